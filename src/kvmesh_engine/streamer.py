"""The Python API: stream the layers of a model that is already loaded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from kvmesh_engine.config import StreamConfig
from kvmesh_engine.interception import home_of, intercepted
from kvmesh_engine.kv import KvCache, KvShape, describe
from kvmesh_engine.runner import Runner
from kvmesh_engine.statistics import Statistics


class Streamer:
    """While it is attached and enabled, calling the model, or its `generate`, streams.

    Without a `config` it reads the environment. `settings` replace single fields of either.
    Attributes that it lacks are the model's.
    """

    def __init__(self, model: nn.Module, config: StreamConfig | None = None, **settings: Any) -> None:
        self.model = model
        self.settings = replace(config or StreamConfig.from_env(), **settings)
        self.enabled, self.attached = self.settings.enabled, False
        self.kv: KvCache | None = None
        self._statistics = Statistics()
        self._interception = ExitStack()
        self._runner: Runner | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def _become(self, *, attached: bool, enabled: bool) -> Self:
        if not (attached and enabled):
            self._runner = None
            self._interception.close()
        elif not self._runner:
            self._runner = self._interception.enter_context(intercepted(self.model, self.settings, self._statistics))
        self.attached, self.enabled = attached, enabled
        return self

    def attach(self) -> Self:
        return self._become(attached=True, enabled=self.enabled)

    def detach(self) -> Self:
        return self._become(attached=False, enabled=self.enabled)

    def enable(self) -> Self:
        return self._become(attached=self.attached, enabled=True)

    def disable(self) -> Self:
        return self._become(attached=self.attached, enabled=False)

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, *_: object) -> None:
        self.detach()

    @contextmanager
    def _streaming(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.attached:
                stack.enter_context(self)
            yield

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """The model's own result. After `allocate_kv`, each call continues the sequence."""
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        kwargs |= {name: value for name, value in given.items() if value is not None}
        if self.kv:
            self.kv.reserve(self.kv.length + input_ids.shape[1])
            kwargs["cache"] = Cache(layers=[_KvLayer(self.kv, number) for number in range(self.kv.shape.layers)])
        with self._streaming(), torch.no_grad():
            result = self.model(input_ids, **kwargs)
        if self.kv:
            self.kv.length += input_ids.shape[1]
        return result

    __call__ = forward

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._streaming():
            return self.model.generate(*args, **kwargs)  # type: ignore[operator]

    def complete(
        self, input_ids: Tensor, max_new_tokens: int = 256, temperature: float = 0.8, top_p: float = 0.9, **kwargs: Any
    ) -> Tensor:
        """Only the new ids, up to the end-of-sequence token or `max_seq_len`. Temperature 0 is greedy."""
        prompt = input_ids.shape[1]
        if self.settings.max_seq_len:
            max_new_tokens = max(1, min(max_new_tokens, self.settings.max_seq_len - prompt))
        sampling = {"temperature": float(temperature), "top_p": top_p, "top_k": 0} if temperature else {}
        ids: Tensor = self.generate(
            input_ids, max_new_tokens=max_new_tokens, do_sample=bool(temperature), **(sampling | kwargs)
        )
        return ids[:, prompt:]

    def allocate_kv(
        self,
        layers: int | None = None,
        heads: int | None = None,
        head_size: int | None = None,
        length: int | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> KvCache:
        """An empty cache for one sequence, on the weights device. Dimensions that are left out are the model's."""
        known = getattr(self.model, "config", None)

        def setting(name: str, otherwise: int) -> int:
            return getattr(known, name, None) or otherwise

        query_heads = setting("num_attention_heads", 32)
        shape = KvShape(
            layers or setting("num_hidden_layers", 32),
            heads or setting("num_key_value_heads", query_heads),
            head_size or setting("head_dim", setting("hidden_size", 128 * query_heads) // query_heads),
            length or self.settings.max_seq_len or min(8192, setting("max_position_embeddings", 8192)),
            dtype,
        )
        self.kv = KvCache(shape, home_of(self.model, self.settings))
        self.kv.reserve(shape.length)
        return self.kv

    def stats(self) -> dict[str, object]:
        report = self._statistics.report() | {"memory": self._runner.memory() if self._runner else {}}
        return report | ({"kv_cache": describe(self.kv.shape, [self.kv])} if self.kv else {})

    def reset_stats(self) -> None:
        self._statistics.reset()


class _KvLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """One layer of a `KvCache` for one call, as transformers wants it."""

    def __init__(self, kv: KvCache, number: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kv, self._number = kv, number

    def get_seq_length(self) -> int:
        return self._kv.length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        sequences, heads, _, head_size = key_states.shape
        shape = self._kv.shape
        if (sequences, heads, head_size) != (1, shape.heads, shape.head_size):
            raise ValueError(
                f"the KV cache is for one sequence with {shape.heads} heads of {shape.head_size}, "
                f"not for {sequences} with {heads} of {head_size}"
            )
        rows = (states[0].transpose(0, 1) for states in (key_states, value_states))
        keys, values = (
            plane.transpose(0, 1)[None].to(key_states.dtype)
            for plane in self._kv.extend(self._number, self._kv.length, next(rows), next(rows))
        )
        return keys, values
