"""Random-weight GGUF models that run thousands of tokens a second and need no download.

Their text is nonsense, but their log-probabilities depend on the whole context, so a wrong cache shows.
`python tests/tiny_models.py ARCHITECTURE` prints the path of one.
"""

import argparse
import hashlib
import itertools
import tempfile
from pathlib import Path

import gguf
import numpy as np
from platformdirs import user_cache_path

WIDTH = 128
LAYERS = 6
CONTEXT = 131072
WINDOW = 128
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS
FEED_FORWARD = 256
WIDE_LAYERS = WIDE_HEADS = 32
# The width, the feed-forward width and the layers of the models for benchmarks.
SHAPES = {"wide": (WIDTH, FEED_FORWARD, WIDE_LAYERS), "small_hybrid": (576, 2560, 16)}

# Both gains trade a visible context against a visible rounding error between differently batched runs.
MIXER_GAIN = 0.5
LOGIT_GAIN = 0.8

LETTERS = "etaoinshrdlcumwfgypbvkjxqz"  # the commonest in English first
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou may call these tools:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- (tool | tojson) + '\n' }}
    {%- endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content %}
        {%- for part in message.content %}
            {{- part.text }}
        {%- endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- arguments if arguments is string else arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()


def tiny_model(architecture: str = "llama", seed: int = 0) -> Path:
    """The model's GGUF, written on first use. Each seed gives other weights."""
    if architecture not in KINDS:
        raise ValueError(f"no tiny {architecture!r} model; there are {', '.join(KINDS)}")
    # Named for this file's text, so that an edit here is never hidden by a model cached before it.
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    path = user_cache_path("kvmesh") / "test-models" / recipe / f"tiny-{architecture}-{seed}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            Builder(draft, architecture, seed).write()
            draft.replace(path)
    return path


def byte_symbols():
    """The character that byte-level BPE writes for each byte."""
    spare = map(chr, itertools.count(256))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare) for byte in range(256)]


def merges(space):
    pairs = sorted(itertools.product(LETTERS, repeat=2), key=lambda pair: sum(map(LETTERS.index, pair)))
    triples = list(itertools.product(LETTERS[:8], repeat=3))
    return [
        *((space, letter) for letter in LETTERS + LETTERS.upper()),
        *((space + a, b) for a, b in pairs),
        *pairs,
        *((space + a + b, c) for a, b, c in triples),
        *((a + b, c) for a, b, c in triples),
    ]


class Builder:
    """Writes one model.

    Channel 0 of the residual stream holds a constant that no layer reads or writes. The output matrix uses it as
    the bias that these architectures lack, to keep every token but letters and spaces out of replies.
    """

    def __init__(self, path, architecture, seed):
        self.architecture = architecture
        self.file = gguf.GGUFWriter(path, {"wide": "llama", "small_hybrid": "lfm2"}.get(architecture, architecture))
        self.width, self.feed_width, self.layers = SHAPES.get(architecture, (WIDTH, FEED_FORWARD, LAYERS))
        self.random = np.random.default_rng(seed)

    def write(self):
        self.file.add_name(f"tiny-{self.architecture}")
        self.file.add_context_length(CONTEXT)
        self.file.add_embedding_length(self.width)
        self.file.add_block_count(self.layers)
        self.file.add_layer_norm_rms_eps(1e-5)
        self.file.add_file_type(gguf.LlamaFileType.ALL_F32)
        getattr(self, self.architecture)()
        self.file.write_header_to_file()
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()

    def llama(self):
        self.ends()
        self.attention_settings(kv_heads=1)
        for layer in range(LAYERS):
            self.attention(layer)
            self.feed_forward(layer)

    def deepseek2(self):
        """Latent attention, which has no V."""
        rank, rope, plain = 64, 32, 32
        self.ends()
        self.file.add_feed_forward_length(self.feed_width)
        self.file.add_head_count(HEADS)
        self.file.add_head_count_kv(1)
        self.file.add_key_length(rank + rope)
        self.file.add_value_length(rank)
        self.file.add_key_length_mla(plain + rope)
        self.file.add_value_length_mla(plain)
        self.file.add_rope_dimension_count(rope)
        self.file.add_q_lora_rank(rank)
        self.file.add_kv_lora_rank(rank)
        self.file.add_leading_dense_block_count(LAYERS)
        self.file.add_expert_feed_forward_length(self.feed_width)
        self.file.add_expert_shared_count(0)
        shapes = {
            "q_a": (rank, self.width),
            "q_b": (HEADS * (plain + rope), rank),
            "kv_a_mqa": (rank + rope, self.width),
        }
        shapes |= {"k_b": (HEADS, rank, plain), "v_b": (HEADS, plain, rank)}
        for layer in range(LAYERS):
            for name, shape in shapes.items():
                self.add(f"blk.{layer}.attn_{name}.weight", self.random.standard_normal(shape) / np.sqrt(shape[-1]))
            self.input_norm(f"blk.{layer}.attn_norm.weight")
            self.add(f"blk.{layer}.attn_q_a_norm.weight", np.full(rank, 2.5))
            self.add(f"blk.{layer}.attn_kv_a_norm.weight", np.ones(rank))
            self.projection(f"blk.{layer}.attn_output.weight", HEADS * plain, MIXER_GAIN)
            self.feed_forward(layer)

    def qwen2vl(self):
        """Positions in several dimensions, which add an extension to each cell."""
        self.llama()
        self.file.add_rope_dimension_sections([8, 12, 12, 0])
        for layer in range(LAYERS):
            for name, width in (("q", self.width), ("k", HEAD_WIDTH), ("v", HEAD_WIDTH)):
                self.add(f"blk.{layer}.attn_{name}.bias", np.zeros(width))

    def wide(self):
        """For benchmarks: 256 KiB of state a token, twice that of an 8B model, and little else to compute."""
        self.ends()
        self.attention_settings(kv_heads=WIDE_HEADS, heads=WIDE_HEADS)
        for layer in range(WIDE_LAYERS):
            self.attention(layer, WIDE_HEADS, WIDE_HEADS)
            self.feed_forward(layer)

    def gemma3(self):
        self.ends(embedding_gain=self.width**-0.5)  # the engine multiplies Gemma's embeddings by the root of the width
        self.attention_settings(kv_heads=1)
        self.file.add_sliding_window(WINDOW)
        for layer in range(LAYERS):
            self.attention(layer)
            self.head_norms(layer)
            self.feed_forward(layer)
            self.add(f"blk.{layer}.post_attention_norm.weight", np.full(self.width, 0.5))
            self.add(f"blk.{layer}.post_ffw_norm.weight", np.full(self.width, 0.3))

    def small_hybrid(self):
        """For benchmarks: 90 million weights in Q8_0, about as much to compute as SmolLM2-135M."""
        self.lfm2(heads=9, shared_heads=3)

    def lfm2(self, heads=HEADS, shared_heads=1):
        kv_heads = [0, shared_heads] * (self.layers // 2)  # a layer with none is a convolution
        taps = 3
        self.ends(final_norm="token_embd_norm")
        self.attention_settings(kv_heads, heads)
        self.file.add_shortconv_l_cache(taps)
        for layer, attends in enumerate(kv_heads):
            if attends:
                self.attention(layer, heads, shared_heads)
                self.head_norms(layer)
            else:
                self.input_norm(f"blk.{layer}.attn_norm.weight")
                self.add(f"blk.{layer}.shortconv.in_proj.weight", self.matrix(3 * self.width, self.width))
                self.add(f"blk.{layer}.shortconv.conv.weight", self.matrix(self.width, taps))
                self.projection(f"blk.{layer}.shortconv.out_proj.weight", self.width, 0.3)
            self.feed_forward(layer)

    def mamba(self):
        inner, state, rank, taps = 2 * self.width, 16, 8, 4
        self.ends()
        self.file.add_feed_forward_length(0)
        self.file.add_head_count(0)
        self.file.add_ssm_conv_kernel(taps)
        self.file.add_ssm_inner_size(inner)
        self.file.add_ssm_state_size(state)
        self.file.add_ssm_time_step_rank(rank)
        for layer in range(LAYERS):
            self.input_norm(f"blk.{layer}.attn_norm.weight")
            self.add(f"blk.{layer}.ssm_in.weight", self.matrix(2 * inner, self.width))
            self.add(f"blk.{layer}.ssm_conv1d.weight", self.matrix(inner, taps))
            self.add(f"blk.{layer}.ssm_conv1d.bias", np.zeros(inner))
            self.add(f"blk.{layer}.ssm_x.weight", self.matrix(rank + 2 * state, inner) * 2)
            self.add(f"blk.{layer}.ssm_dt.weight", self.matrix(inner, rank))
            # Steps of about 0.002 and these decay rates remember from a hundred tokens to thousands.
            self.add(f"blk.{layer}.ssm_dt.bias", np.full(inner, np.log(0.002)))
            self.add(f"blk.{layer}.ssm_a", np.tile(-np.geomspace(0.1, 5, state), (inner, 1)))
            self.add(f"blk.{layer}.ssm_d", np.ones(inner))
            self.projection(f"blk.{layer}.ssm_out.weight", inner, 2 * MIXER_GAIN)

    def ends(self, embedding_gain=1.0, final_norm="output_norm"):
        """The vocabulary, the embeddings and the output matrix."""
        symbols = byte_symbols()
        space = symbols[ord(" ")]
        pairs = merges(space)
        tokens = [*symbols, *(left + right for left, right in pairs), *CONTROL_TOKENS]
        self.file.add_tokenizer_model("gpt2")
        self.file.add_tokenizer_pre("gpt-2")
        self.file.add_token_list(tokens)
        self.file.add_token_merges([" ".join(pair) for pair in pairs])
        self.file.add_token_types(
            [gguf.TokenType.CONTROL if token in CONTROL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
        )
        self.file.add_bos_token_id(tokens.index("<|endoftext|>"))
        self.file.add_eos_token_id(tokens.index("<|im_end|>"))
        self.file.add_add_bos_token(False)
        self.file.add_chat_template(CHAT_TEMPLATE)

        embeddings = self.random.standard_normal((len(tokens), self.width))
        embeddings[:, 0] = 1
        self.add("token_embd.weight", embeddings * embedding_gain)
        self.add(f"{final_norm}.weight", np.ones(self.width))
        output = self.matrix(len(tokens), self.width) * LOGIT_GAIN
        output[:, 0] = [
            0 if set(token.lower().removeprefix(space.lower())) <= set(LETTERS) else -50 for token in tokens
        ]
        self.add("output.weight", output)

    def attention_settings(self, kv_heads, heads=HEADS):
        self.file.add_feed_forward_length(self.feed_width)
        self.file.add_head_count(heads)
        self.file.add_head_count_kv(kv_heads)
        self.file.add_key_length(HEAD_WIDTH)
        self.file.add_value_length(HEAD_WIDTH)
        self.file.add_rope_freq_base(1e6)

    def attention(self, layer, heads=HEADS, kv_heads=1):
        self.input_norm(f"blk.{layer}.attn_norm.weight")
        # Sharp attention: a flat one averages a long context into nothing.
        self.add(f"blk.{layer}.attn_q.weight", self.matrix(heads * HEAD_WIDTH, self.width) * 2.5)
        self.add(f"blk.{layer}.attn_k.weight", self.matrix(kv_heads * HEAD_WIDTH, self.width))
        self.add(f"blk.{layer}.attn_v.weight", self.matrix(kv_heads * HEAD_WIDTH, self.width))
        self.projection(f"blk.{layer}.attn_output.weight", heads * HEAD_WIDTH, MIXER_GAIN)

    def head_norms(self, layer):
        self.add(f"blk.{layer}.attn_q_norm.weight", np.full(HEAD_WIDTH, 2.5))
        self.add(f"blk.{layer}.attn_k_norm.weight", np.ones(HEAD_WIDTH))

    def feed_forward(self, layer):
        self.input_norm(f"blk.{layer}.ffn_norm.weight")
        self.add(f"blk.{layer}.ffn_gate.weight", self.matrix(self.feed_width, self.width))
        self.add(f"blk.{layer}.ffn_up.weight", self.matrix(self.feed_width, self.width))
        self.projection(f"blk.{layer}.ffn_down.weight", self.feed_width, 0.5)

    def input_norm(self, name):
        self.add(name, np.arange(self.width) > 0)

    def projection(self, name, columns, gain):
        """A matrix that writes to the residual stream."""
        weights = self.matrix(self.width, columns) * gain
        weights[0] = 0
        self.add(name, weights)

    def matrix(self, rows, columns):
        return self.random.standard_normal((rows, columns)) / np.sqrt(columns)

    def add(self, name, weights):
        weights, kind = weights.astype(np.float32), gguf.GGMLQuantizationType.Q8_0
        if (
            self.architecture == "small_hybrid"
            and name.startswith("blk")
            and min(weights.shape) > 32
            and weights.ndim == 2
        ):
            self.file.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
        else:
            self.file.add_tensor(name, weights)


ARCHITECTURES = ("llama", "gemma3", "lfm2", "mamba")
KINDS = (*ARCHITECTURES, "deepseek2", "qwen2vl", *SHAPES)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a tiny random-weight model and print its path.")
    parser.add_argument("architecture", nargs="?", default="llama", choices=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(tiny_model(arguments.architecture, arguments.seed))
