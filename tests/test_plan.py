"""The planner on recorded facts: no engine and no GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from kvmesh.errors import SetupError
from kvmesh_worker.llama.flags import UserFlags
from kvmesh_worker.sizing import memory, standalone
from kvmesh_worker.sizing.gguf_header import GgufHeader
from kvmesh_worker.sizing.machine import Gpu, Machine, amd_gpus, apple_gpu, nvidia_gpus, within_cgroups
from kvmesh_worker.sizing.model import describe
from kvmesh_worker.sizing.plan import Measured, Wishes, plan
from kvmesh_worker.sizing.settings import NEWER_BUILD, OLDER_BUILD, interpret

MIB, GIB = 1 << 20, 1 << 30
HYBRID = {"full_attention_interval": 4, "ssm.conv_kernel": 4, "ssm.inner_size": 6144}
HYBRID |= {"ssm.state_size": 128, "ssm.group_count": 16}


def model(gib=17, architecture="llama", extra=None):
    """64 layers and 262,144 bytes a token. Half of each layer is experts."""
    values = {"block_count": 64, "context_length": 262144, "embedding_length": 5120, "feed_forward_length": 17408}
    values |= {"attention.head_count": 24, "attention.head_count_kv": 4, "vocab_size": 150_000}
    values |= {"attention.key_length": 256, "attention.value_length": 256} | (extra or {})
    metadata = {f"{architecture}.{key}": value for key, value in values.items() if value is not None}
    tensors = {
        f"blk.{n}.{part}.weight": (gib - 1) * GIB // 128 for n in range(64) for part in ("attn_q", "ffn_up_exps")
    }
    tensors |= {"token_embd.weight": GIB // 2, "output.weight": GIB // 2}
    return describe(GgufHeader(metadata | {"general.architecture": architecture}, tensors))


def machine(*vram, ram=65536, available=60000):
    return Machine(16, ram * MIB, available * MIB, tuple(Gpu(f"CUDA{n}", v * MIB, v * MIB) for n, v in enumerate(vram)))


def settings(subject=None, flags="", host=None, env=None, **more):
    return interpret(subject or model(), UserFlags(flags.split(), env or {}), host or machine(49152), **more)


def planned(host, subject=None, flags="", measured=(), **wishes):
    return plan(settings(subject, flags, host), host, Wishes(**wishes), measured)


def reason(sizes, topic):
    return next(each.text for each in sizes.reasons if each.topic == topic)


@pytest.mark.parametrize(
    ("architecture", "extra", "flags", "expected"),
    [
        ("llama", {}, "", 262144),
        ("llama", {}, "-ctk=q8_0 --cache-type-v f32 --cache-type-v=q4_0", 64 * 1024 * (34 + 18) // 32),
        ("llama", {"attention.head_count_kv": None}, "", 6 * 262144),
        ("qwen35", HYBRID, "", 65536),
        ("qwen35", HYBRID | {"block_count": 65, "nextn_predict_layers": 1}, "", 65536),
        ("falcon-h1", HYBRID | {"full_attention_interval": None}, "", 262144),
        ("gpt-oss", {"attention.sliding_window": 128}, "", 131072),
        ("gpt-oss", {"attention.sliding_window": 128}, "--swa-full", 262144),
        ("phi3", {"attention.sliding_window": 2047}, "", 262144),
        ("rwkv7", {"wkv.head_size": 64}, "", 0),
    ],
)
def test_a_token_costs_only_the_layers_that_grow(architecture, extra, flags, expected):
    assert memory.token_bytes(settings(model(17, architecture, extra), flags)) == expected


@pytest.mark.parametrize(
    ("build", "flags", "alone", "kept"),
    [
        (NEWER_BUILD, "", False, 3),
        (NEWER_BUILD, "--ctx-checkpoints 5", False, 5),
        (OLDER_BUILD, "", False, 0),
        (OLDER_BUILD, "", True, 18),
    ],
)
def test_only_the_checkpoints_that_the_engine_may_keep_are_counted(build, flags, alone, kept):
    given = replace(settings(model(17, "qwen35", HYBRID), flags), build=build)
    sizes = plan(given.without_worker() if alone else given, machine(49152), Wishes(slots=4, context=131072))
    assert sizes.uses["host"].checkpoints == 4 * kept * memory.checkpoint_bytes(given, 131072)


def test_slots_go_before_the_context_falls_below_64k():
    sizes = [planned(machine(ram=262144, available=gib * 1024)) for gib in (250, 128, 75, 45, 30)]
    assert [each.slots for each in sizes] == [4, 4, 2, 1, 1]
    assert sizes[0].context == 131072
    assert all(each.context >= 65536 for each in sizes[:-1])
    assert sizes[-1].context < 65536
    assert "70%" in reason(sizes[-1], "context")


def test_given_sizes_are_kept_with_a_warning_when_they_do_not_fit():
    sizes = planned(machine(available=20000), slots=3, context=100_000)
    assert (sizes.slots, sizes.context, sizes.settings.key_type, sizes.fits) == (3, 100_000, "f16", False)
    assert "exceed the available memory" in reason(sizes, "fit")


def test_the_kv_type_follows_the_hardware_and_not_the_load():
    assert planned(machine(ram=32768, available=32000)).settings.key_type == "q8_0"
    assert planned(machine(ram=65536, available=32000)).settings.key_type == "f16"
    assert planned(machine(ram=32768, available=32000), flags="-ctk f16").settings.key_type == "f16"
    assert planned(machine(ram=32768, available=32000), flags="-fa off").settings.key_type == "f16"


def test_workers_share_the_machine():
    one, two = (planned(machine(ram=131072, available=128000), workers=count) for count in (1, 2))
    assert (one.threads, two.threads) == (16, 8)
    assert 2 * two.uses["host"].peak < 128000 * MIB < 2 * one.uses["host"].peak


def test_each_gpu_holds_its_layers_and_stays_within_its_free_memory():
    sizes = planned(machine(24576, 16384))
    first, second = sizes.uses["CUDA0"], sizes.uses["CUDA1"]
    assert (sizes.gpu_layers, sizes.uses["host"].kv, sizes.uses["host"].weights) == (65, 0, GIB // 2)
    assert first.kv / second.kv == pytest.approx(39 / 25)
    assert first.peak < 23 * GIB
    assert second.peak < 15 * GIB
    assert "CUDA" in reason(sizes, "context")


def test_vram_that_others_use_is_not_planned():
    busy = replace(machine(), gpus=(Gpu("CUDA0", 48 * GIB, 30 * GIB),))
    assert planned(busy).uses["CUDA0"].peak < 30 * GIB < planned(machine(49152)).uses["CUDA0"].peak


def test_a_model_beyond_vram_is_offloaded_in_part():
    sizes = planned(machine(12288))
    assert 0 < sizes.gpu_layers < 65
    assert sizes.slots == 1
    assert 10 * GIB < sizes.uses["CUDA0"].peak <= 11 * GIB
    assert sum(use.weights for use in sizes.uses.values()) == 17 * GIB


@pytest.mark.parametrize(
    ("flags", "weights", "kv"),
    [
        ("-ngl -1", (0.5, 8.25, 8.25), (0, 33, 31)),
        ("-ngl 33 -ts 1,0", (8.5, 8.5, 0), (32, 32, 0)),
        ("-cmoe -sm none -mg 1", (8.5, None, 8.5), (0, None, 64)),
        ("-ncmoe 16 -dev CUDA0", (2.5, 14.5, None), (0, 64, None)),
        ("-kvo -nkvo -ot attn_q=CUDA1,exps=CPU", (8.5, 0, 8.5), (64, 0, 0)),
        ("-sm row", (0.5, 8.25, 8.25), (0, 64, 0)),
        ("-dev none", (17, None, None), (64, None, None)),
    ],
)
def test_offload_flags_move_weights_and_kv(flags, weights, kv):
    uses = planned(machine(49152, 49152), flags=flags, slots=1, context=256).uses
    found = [uses.get(name) for name in ("host", "CUDA0", "CUDA1")]
    assert tuple(use and use.weights / GIB for use in found) == weights
    assert tuple(use and use.kv / MIB for use in found) == kv


def test_a_mac_counts_its_gpu_against_the_same_memory():
    mac = Machine(8, 64 * GIB, 44 * GIB, (apple_gpu(64 * GIB, 44 * GIB),))
    sizes = planned(mac)
    assert sizes.uses["MTL0"].kv > 0
    assert sum(use.peak for use in sizes.uses.values()) + sizes.staging_bytes < 44 * GIB
    assert sizes.kv_bytes < planned(machine(44 * 1024, available=44 * 1024)).kv_bytes


def test_a_draft_model_and_a_projector_take_their_room():
    host = machine(65536)
    sizes = plan(settings(host=host, draft=model(2, "qwen35", HYBRID), projector_bytes=GIB), host, Wishes())
    assert sizes.uses["CUDA0"].draft > 2 * GIB + 65536 * sizes.context
    assert sizes.uses["CUDA0"].projector == GIB
    assert sizes.kv_bytes < planned(host).kv_bytes


def test_a_probed_limit_bounds_every_kv_type():
    limit = [Measured("q8_0", 20480, is_limit=True)]
    same, other = (planned(machine(49152), flags=f"-ctk {t} -ctv {t}", measured=limit) for t in ("q8_0", "f16"))
    assert (same.slots, same.context, other.context) == (1, 20480, 10752)
    assert "probe" in reason(same, "context")


def test_a_probe_that_found_no_limit_only_waives_the_margins():
    host = machine(ram=131072, available=30000)
    assert planned(host, measured=[Measured("f16", 4096, is_limit=False)]).context == planned(host).context
    assert planned(host, measured=[Measured("f16", 40960, is_limit=False)]).context == 40960 > planned(host).context


@pytest.mark.parametrize("flags", ["-ctk q9", "-ts a,b", "-ot (=CPU", "-ngl many", "-mg 3", "--cache-ram 1"])
def test_bad_flags_are_refused(flags):
    with pytest.raises(SetupError):
        settings(flags=flags)


CARDS = [["0", "GPU-aa11", "24576", "24000"], ["1", "GPU-bb22", "16384", "16000"]]


@pytest.mark.parametrize(
    ("visible", "order", "totals"),
    [
        (None, "", [24576, 16384]),
        ("0", "PCI_BUS_ID", [24576]),
        ("0", "", [16384]),
        ("GPU-aa", "", [24576]),
        ("1,7,0", "PCI_BUS_ID", [16384]),
        ("", "", []),
    ],
)
def test_only_the_cards_that_cuda_shows_count(visible, order, totals):
    env = {"CUDA_DEVICE_ORDER": order} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert [gpu.total // MIB for gpu in nvidia_gpus(CARDS, env)] == totals


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def test_amd_cards_are_read_from_sysfs(tmp_path):
    for node, total in ((128, GIB // 2), (129, 24 * GIB)):
        write(tmp_path / f"sys/class/drm/renderD{node}/device", {"mem_info_vram_total": total, "mem_info_vram_used": 5})
    assert amd_gpus(tmp_path, {}) == (Gpu("ROCm0", 24 * GIB, 24 * GIB - 5),)


@pytest.mark.parametrize(
    ("line", "top", "limit", "usage", "prefix", "unlimited"),
    [
        ("0::/pod/app", "", "memory.max", "memory.current", "", "max"),
        ("4:memory:/pod/app", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63 - 4096),
    ],
)
def test_an_outer_cgroup_limits_and_its_cache_is_free(tmp_path, line, top, limit, usage, prefix, unlimited):
    stat = f"{prefix}active_file 100\n{prefix}inactive_file 200\n{prefix}shmem 50\n"
    write(tmp_path, {"proc/self/cgroup": line})
    files = {limit: 1000, usage: 900, "memory.stat": stat, f"app/{limit}": unlimited, f"app/{usage}": 10}
    write(tmp_path / "sys/fs/cgroup" / top / "pod", files | {"app/memory.stat": stat})
    assert within_cgroups(tmp_path, 8000, 7000) == (1000, 400)


def decide(env, flags="", subject=None, host=None, supported=True):
    subject, host = subject or model(), host or machine(49152)
    user = standalone.user_flags(flags.split(), {"CTX": "65536"} | env)
    sizes = plan(interpret(subject, user, host), host, standalone.wishes(user, Wishes(), subject.trained_context))
    cache = standalone.cache_ram(sizes, host, user, supported)
    return cache, standalone.slot_save_path(sizes, user, supported, Path("slots"), cache)


@pytest.mark.parametrize(
    ("case", "value", "text"),
    [
        ({"env": {}}, "19660", "need 40960"),
        ({"env": {"NGL": "999"}}, "19660", "need 40960"),
        ({"env": {}, "flags": "-ot a=CUDA1"}, "19660", "need 40960"),
        ({"env": {"CTX": "8192"}}, None, "need 5120"),
        ({"env": {}, "flags": "-c 8192"}, None, "need 5120"),
        ({"env": {"CTX": "32768", "KV_TYPE": "q8_0"}}, "10880", "need 10880"),
        ({"env": {}, "subject": model(17, "qwen35", HYBRID)}, "13981", "need 13981"),
        ({"env": {}, "subject": model(40)}, None, "exceed VRAM"),
        # Changed: what stays on the host is now counted, so partial offload is no reason to decline.
        ({"env": {"NGL": "40"}}, "19660", "need 40960"),
        ({"env": {}, "flags": "-nkvo"}, "19660", "need 40960"),
        ({"env": {}, "flags": "-ot a=CUDA0,b=CPU"}, "19660", "need 40960"),
        ({"env": {"CACHE_RAM": "12000"}}, "12000", "CACHE_RAM"),
        ({"env": {"CACHE_RAM": "-1"}}, "-1", "CACHE_RAM"),
        ({"env": {"CACHE_RAM": "0"}}, "0", "CACHE_RAM"),
        ({"env": {}, "flags": "-cram=100"}, None, "your own flag"),
        ({"env": {"CTX": "0", "KV_TYPE": "q4_0"}}, "19660", "need 46080"),
        ({"env": {"CTX": "32768"}, "flags": "-np 2"}, "14336", "need 14336"),
    ],
)
def test_the_ram_cache_is_sized_or_declined_with_a_reason(case, value, text):
    cache, _ = decide(**case)
    assert (cache.value, cache.reason.warning) == (value, False)
    assert text in cache.reason.text


@pytest.mark.parametrize(
    "case",
    [
        {"env": {"CACHE_RAM": "12000", "LLAMA_ARG_CACHE_RAM": "4096"}},
        {"env": {"CACHE_RAM": "plenty"}},
        {"env": {"CACHE_RAM": "12000"}, "supported": False},
    ],
)
def test_a_ram_cache_setting_that_cannot_apply_is_a_warning(case):
    cache, _ = decide(**case)
    assert (cache.value, cache.reason.warning) == (None, True)


def test_a_default_above_the_ceiling_is_shrunk():
    # Changed: declining left the engine's 8,192 MiB in force. The ceiling is under 6,000 MiB because the engine's
    # own use of the host now comes off the available memory first.
    host = machine(49152, available=12000)
    own_use = planned(host, slots=1, context=65536).uses["host"].peak
    assert 5000 < int(decide({}, host=host)[0].value) == (12000 * MIB - own_use) // MIB // 2


def test_kv_on_the_host_comes_off_the_ram_cache():
    offloaded, on_host = (decide({}, flags, host=machine(49152, available=40000))[0] for flags in ("", "-nkvo"))
    assert int(offloaded.value) - int(on_host.value) == pytest.approx(16384 / 2, abs=50)


def test_kv_types_come_from_the_strongest_source():
    env = {"LLAMA_ARG_CACHE_TYPE_K": "f32", "KV_TYPE": "q8_0", "KV_TYPE_V": "q5_1"}
    for flags, expected in (([], ("q8_0", "q5_1")), (["-ctv", "q4_0"], ("q8_0", "q4_0"))):
        found = interpret(model(), standalone.user_flags(flags, env), machine())
        assert (found.key_type, found.value_type) == expected


PERSIST = {"HOST": "[::1]", "CACHE_ISOLATE": "off", "SLOT_PERSIST": "yes"}


@pytest.mark.parametrize(
    ("env", "flags", "granted", "text"),
    [
        ({}, "", False, "anyone who reaches 0.0.0.0"),
        ({}, "--api-key secret", True, "erased"),
        ({"HOST": "0.0.0.0"}, "--host localhost", True, "erased"),
        ({"HOST": "127.0.0.1"}, "--slot-save-path mine", False, "your own flag"),
        ({"HOST": "127.0.0.1", "CACHE_RAM": "0"}, "", False, "no cache"),
        (PERSIST, "", True, "SLOT_PERSIST is on"),
        (PERSIST, "-ngl -1", True, "SLOT_PERSIST is on"),
        (PERSIST, "-ngl 40", False, "on the host"),
        (PERSIST | {"LLAMA_ARG_CPU_MOE": "enabled"}, "", False, "on the host"),
        (PERSIST | {"LLAMA_ARG_KV_OFFLOAD": "off"}, "", False, "on the host"),
        (PERSIST | {"LLAMA_ARG_KV_OFFLOAD": "off"}, "-kvo", True, "SLOT_PERSIST is on"),
        (PERSIST, "--spec-type ngram-simple", False, "speculative"),
        (PERSIST, "--models-preset a.ini", False, "preset"),
        (PERSIST | {"SPLIT_MODE": "row"}, "", False, "SPLIT_MODE"),
    ],
)
def test_slot_files_need_a_guard_and_a_purpose(env, flags, granted, text):
    _, slots = decide(env, flags)
    assert slots.value == ("slots" if granted else None)
    assert text in slots.reason.text
