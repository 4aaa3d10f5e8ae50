"""Clients that keep conversations going, and hold every answer against a cold run."""

import json
import random
import threading
import time
from collections import Counter

import httpx

from harness.conversations import COLD_TOLERANCE, WITH_LOGPROBS, distance, events, system, user

# Longer than any fault here can delay a request.
_HANG_SECONDS = 120
_TURNS = 6


class Failed(Exception):
    def __init__(self, reason, *, answering=False):
        super().__init__(reason)
        self.answering = answering


class Traffic:
    def __init__(self, site, seed):
        self.counts, self.findings = Counter(), []
        # When each process, by name or itself, was last out of reach.
        self.down_until = {}
        self._site, self._stopping, self._histories = site, threading.Event(), {}
        kinds = (self._whole, self._streamed, self._kept)
        self._threads = [
            threading.Thread(target=self._client, args=(turn, random.Random(f"{seed} {number}")), daemon=True)
            for number, turn in enumerate(kinds)
        ]
        for thread in self._threads:
            thread.start()

    def _client(self, turn, chance):
        def begin():
            return [system(chance.randrange(3), 250)], f"session {chance.random()}"

        # More conversations than slots, so that state keeps moving.
        conversations = [begin() for _ in range(3)]
        while not self._stopping.wait(0.05):
            messages, session = conversations[at := chance.randrange(len(conversations))]
            router, started = chance.choice(self._site.routers), time.monotonic()
            question = user(chance.random(), chance.randrange(5, 90))
            try:
                messages += [question, {"role": "assistant", "content": turn(router, [*messages, question], session)}]
                self.counts["answers"] += 1
            except httpx.TimeoutException:
                self.findings.append(f"{turn.__name__} hung")
            except (Failed, httpx.TransportError) as error:
                excuses = [router, *(["engine"] if getattr(error, "answering", False) else [])]
                if any(self.down_until.get(each, 0) > started for each in excuses):
                    self.counts["requests whose router died, or whose engine died in mid-answer"] += 1
                else:
                    self.findings.append(f"{turn.__name__} failed: {error!r}")
                # Whether the server kept that turn is open, so only what came before is checked.
                conversations[at] = begin() if turn == self._kept else conversations[at]
            except Exception as error:
                self.findings.append(f"{turn.__name__}: {error!r}")
            if len(messages) > 2 * _TURNS:
                conversations[at] = begin()

    def _check(self, messages, reply, timings):
        self.counts["prompt tokens"] += timings["cache_n"] + timings["prompt_n"]
        self.counts["reused tokens"] += timings["cache_n"]
        if (off := distance(reply, self._cold(messages))) >= COLD_TOLERANCE:
            self.findings.append(f"a wrong answer, off by {off:.3f}, after {timings}")

    def _cold(self, messages):
        return self._site.bare.cold(messages, max_tokens=1, **WITH_LOGPROBS)

    def _post(self, router, path, **body):
        return router.http.stream("POST", path, json=body, timeout=_HANG_SECONDS)

    @staticmethod
    def _accepted(response):
        if response.status_code != 200:
            raise Failed(f"{response.status_code} {response.read()}")
        return response

    def _whole(self, router, messages, _session):
        fields = {"messages": messages, "max_tokens": 16, "temperature": 0, **WITH_LOGPROBS}
        with self._post(router, "/v1/chat/completions", **fields) as response:
            reply = json.loads(self._accepted(response).read())
        self._check(messages, reply, reply["timings"])
        return reply["choices"][0]["message"]["content"]

    def _streamed(self, router, messages, _session):
        fields = {"messages": messages, "max_tokens": 48, "temperature": 0, "stream": True, **WITH_LOGPROBS}
        with self._post(router, "/v1/chat/completions", **fields) as response:
            *chunks, last = events(self._accepted(response))
        if last != "[DONE]":
            raise Failed(last, answering=bool(chunks))
        first = next(chunk for chunk in chunks if chunk["choices"][0].get("logprobs"))
        self._check(messages, first, chunks[-1]["timings"])
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    def _kept(self, router, messages, session):
        fields = {"system_prompt": messages[0]["content"], "max_new_tokens": 16, "top_k": 1}
        with self._post(router, "/chat", session_id=session, message=messages[-1]["content"], **fields) as response:
            lines = (line[5:].strip() for line in self._accepted(response).iter_lines() if line.startswith("data:"))
            *tokens, last = (json.loads(line) for line in lines if line != "[DONE]")
        if last["type"] != "done":
            raise Failed(last, answering=bool(tokens))
        likeliest = self._cold(messages)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        tied = [top["id"] for top in likeliest if top["logprob"] > likeliest[0]["logprob"] - COLD_TOLERANCE]
        if tokens and tokens[0]["id"] not in tied:
            self.findings.append(f"a wrong answer from /chat: {tokens[0]}, not one of {tied}")
        self._histories[session] = [*(each["content"].strip() for each in messages[1:]), last["full_response"]]
        # Later prompts have the reply as it was generated, not trimmed.
        return "".join(token["text"] for token in tokens)

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        for session, expected in self._histories.items():
            answer = self._site.routers[0].http.get("/chat/history", params={"session_id": session}).json()
            if [each["content"] for each in answer["history"]][: len(expected)] != expected:
                self.findings.append(f"the history of {session} is not whole")
            self.counts["histories checked"] += 1
