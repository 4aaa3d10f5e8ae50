"""A scripted engine of the base protocol, with the original's habits: `line_engine.py TOKENIZER JOURNAL [FEATURES]`.

It obeys the last user message that it holds, and answers one byte a token, which no tokenizer would:

    say TEXT      replies TEXT and ends its turn
    repeat TEXT   replies TEXT for ever, and `slowly TEXT` does so at 100 tokens a second
    print TEXT    writes TEXT into the protocol and falls silent; `babble TEXT` writes it before every token
    crash, sleep, spin SECONDS

The journal has a line for each command, with what the engine then holds.
"""

import json
import os
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

CAPACITY, WINDOW = 4, 3000
LLAMA3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
USER, ASSISTANT = (f"<|start_header_id|>{role}<|end_header_id|>\n\n".encode() for role in ("user", "assistant"))


def write_tokenizer(folder):
    """Llama 3's special tokens, and no chat template."""
    from tiny_safetensors import tiny_safetensors

    tokenizer = Tokenizer.from_file(str(tiny_safetensors() / "tokenizer.json"))
    tokenizer.add_special_tokens(LLAMA3)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


class Script:
    """How a test starts the engine, and reads its journal."""

    def __init__(self, folder, features=None):
        self.tokenizer_file, self.journal = write_tokenizer(folder), folder / "journal"
        self.tokenizer = Tokenizer.from_file(str(self.tokenizer_file))
        self.command = [sys.executable, __file__, str(self.tokenizer_file), str(self.journal)]
        self.command += [json.dumps(features)] if features else []
        self.journal.touch()

    def entries(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines()]

    def requests(self):
        return [entry for entry in self.entries() if entry["command"] == "REQUEST"]

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


class Engine:
    def __init__(self, tokenizer_file):
        vocabulary = Tokenizer.from_file(tokenizer_file).get_vocab()
        spare = iter(range(256, 512))
        symbols = {chr(b) if chr(b).isprintable() and b != 32 else chr(next(spare)): b for b in range(256)}
        self.pieces = {number: bytes(map(symbols.get, name)) for name, number in vocabulary.items()}
        self.bytes = {byte: vocabulary[symbol] for symbol, byte in symbols.items()}
        self.end = vocabulary["<|eot_id|>"]
        self.held = {}

    def next_token(self, kv):
        before, _, said = b"".join(map(self.pieces.get, kv)).rpartition(ASSISTANT)
        verb, _, text = before.rpartition(USER)[2].removesuffix(b"<|eot_id|>").partition(b" ")
        if verb == b"crash":
            sys.exit("the reactor is on fire")
        if verb in (b"print", b"babble"):
            print(text.decode(), flush=True)
        time.sleep({b"sleep": 3600, b"print": 3600, b"slowly": 0.01}.get(verb, 0))
        until = time.monotonic() + (float(text) if verb == b"spin" and not said else 0)
        while time.monotonic() < until:
            pass
        if verb in (b"repeat", b"slowly"):
            return self.bytes[text[len(said) % len(text)]]
        return self.bytes[text[len(said)]] if len(said) < len(text) else self.end

    def request(self, name, tokens, most, temperature, top_k, stops):
        tokens, stops = ([int(number) for number in listed.split(",") if number] for listed in (tokens, stops))
        evicted = name not in self.held and len(self.held) == CAPACITY and self.held.pop(next(iter(self.held)))
        kv = self.held[name] = self.held.pop(name, [])
        entry = {"tokens": tokens, "cached": len(kv), "evicted": bool(evicted), "kv": kv, "emitted": 0}
        entry |= {"most": int(most), "temperature": float(temperature), "top_k": int(top_k), "stops": stops}
        if not tokens or len(kv) + len(tokens) >= WINDOW:
            kv += tokens[:5]
            return entry, f"ERROR {'context_window_full' if tokens else 'no_tokens'}"
        kv += tokens
        while entry["emitted"] < max(1, int(most)) and len(kv) < WINDOW:
            token = self.next_token(kv)
            print(f"TOKEN {token} 1.00\r", flush=True)
            entry["emitted"] += 1
            if token in stops:
                break
            kv.append(token)
        return entry, f"DONE {entry['emitted']} 1.00"

    def obey(self, command, *fields):
        if command == "REQUEST" and len(fields) == 6:
            return self.request(*fields)
        if command == "RESET":
            self.held.pop(fields[0], None)
            return {}, "RESET_OK"
        if command == "TRIM":
            del self.held[fields[0]][int(fields[1]) :]
            return {}, f"TRIM_OK {len(self.held[fields[0]])}"
        return {}, "ERROR unknown_cmd"


def main(tokenizer_file, journal, features=None):
    engine = Engine(tokenizer_file)
    print(f"[engine] features {features}" if features else "[engine] loading", "", "READY", sep="\n", flush=True)
    for line in sys.stdin:
        command, *fields = line.strip().split("|")
        entry, answer = engine.obey(command, *fields)
        answer += f" {len(entry['kv'])} 0.50" if features and answer.startswith("DONE") else ""
        about = {"command": command, "id": fields and fields[0], "pid": os.getpid()}
        with Path(journal).open("a") as file:
            file.write(json.dumps(about | entry | {"threads": os.environ["OMP_NUM_THREADS"]}) + "\n")
        if command == "QUIT":
            return
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
