"""Plan profiles, sweep results, tensor dumps and cached weight digests keep release 0.1.0's formats."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.harness.real_engine import LocalEngine
from support.models.fixed_models import fixed_tensor, write_fixed_model
from support.struct_samples import by_field_name, sample_of, without_additions
from twostroke.deploy.bench.goodput import SweepResult
from twostroke.deploy.bench.outputs import write_json
from twostroke.deploy.plan.profile import Profile, Sharing, profile_text, read_profile
from twostroke.engine.loader.weight_digest import digest_files

RECORDED = Path(__file__).parent / "recorded"


def dump_passes(folder):
    """Dumps the tensors of a prefill and a decode step, and returns the two files."""
    model = write_fixed_model(folder / "model", "llama")
    LocalEngine(model, debug_tensor_dump_output_folder=str(folder / "dump")).generate([[3, 1, 4]], 2)
    return sorted(folder.glob("dump/*/*"))[:2]


def write_weights(path, name):
    save_file({name: fixed_tensor(name, 3, 4)}, path)
    return path


def test_a_plan_profile_of_the_release_is_read_and_written_unchanged():
    path = RECORDED / "plan_profile.json"
    # The release refuses a profile with unknown fields, so not even an optional one may be added.
    assert json.loads(profile_text(read_profile(path))) == json.loads(path.read_text())


def test_a_plan_profile_without_optional_fields_gets_the_defaults_of_the_release(tmp_path):
    recorded = json.loads((RECORDED / "plan_profile_defaults.json").read_text())
    required = ["version", "prompt_steps", "decode_steps", "prompt_attention_ns", "decode_attention_ns"]
    required += ["kv_bytes_per_token", "max_total_tokens"]
    (tmp_path / "profile.json").write_text(json.dumps({name: recorded[name] for name in required}))
    assert by_field_name(read_profile(tmp_path / "profile.json")) == recorded


def test_a_sweep_result_of_the_release_is_read_and_written_with_the_same_fields(tmp_path):
    text = (RECORDED / "sweep_result.json").read_text()
    write_json(str(tmp_path / "sweep.json"), result := msgspec.json.decode(text, type=SweepResult))
    written, recorded = json.loads((tmp_path / "sweep.json").read_text()), json.loads(text)
    assert without_additions(written, recorded) == recorded
    required = {
        each.name: getattr(result, each.name) for each in msgspec.structs.fields(result) if each.required
    }
    assert SweepResult(**required).version == recorded["version"]


def test_a_tensor_dump_has_the_file_names_metadata_and_tensors_of_the_release(tmp_path):
    recorded, written = sorted((RECORDED / "tensor_dump").iterdir()), dump_passes(tmp_path)
    assert [path.name for path in written] == [path.name for path in recorded]
    for ours, theirs in zip(written, recorded, strict=True):
        assert safe_open(ours, "pt").metadata() == safe_open(theirs, "pt").metadata()
        torch.testing.assert_close(load_file(ours), load_file(theirs), atol=1e-4, rtol=1e-4)


def test_a_weight_digest_is_cached_as_the_release_cached_it(tmp_path):
    recorded = json.loads((RECORDED / "weight_digest.json").read_text())
    assert digest_files([write_weights(tmp_path / "weights", "a")], tmp_path / "cache") == recorded["digest"]
    assert [path.read_text() for path in (tmp_path / "cache").iterdir()] == [recorded["cache_entry"]]


def test_a_weight_digest_that_the_release_cached_is_used(tmp_path):
    """The entry belongs to other weights, so the digest can only have come from the cache."""
    recorded = json.loads((RECORDED / "weight_digest.json").read_text())
    weights = write_weights(tmp_path / "weights", "b")
    (tmp_path / cache_entry_name(weights)).write_text(recorded["cache_entry"])
    assert digest_files([weights], tmp_path) == recorded["digest"]


def cache_entry_name(weights):
    """Returns the release's name for a file's cache entry. It covers the ctime, so it cannot be recorded."""
    stat = weights.stat()
    identity = f"{weights.resolve()}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"


def record(folder):
    required = {"prompt_steps": [(128, 9.5), (4096, 110.0)], "decode_steps": [(1, 6.25), (256, 14.0)]}
    required |= {"prompt_attention_ns": 0.4, "decode_attention_ns": 45.0}
    required |= {"kv_bytes_per_token": 131_072, "max_total_tokens": 400_000}
    optional = {"model": "an 8B model", "overhead_ms": 5.0, "overhead_ns_per_token": 700.0, "handoff_ms": 2.0}
    optional |= {"sharing": Sharing(1.5, [1.25, 3.0], 0.75), "page_size": 32, "max_running_requests": 128}
    optional |= {"chunked_prefill_size": 4096, "num_reserved_decode_tokens": 256, "local_prefill_tokens": 64}
    (RECORDED / "plan_profile.json").write_text(profile_text(Profile(**required, **optional)))
    (RECORDED / "plan_profile_defaults.json").write_text(profile_text(Profile(**required)))

    sweep = msgspec.structs.replace(sample_of(SweepResult, 0), version=sample_of(SweepResult, None).version)
    write_json(str(RECORDED / "sweep_result.json"), sweep)

    shutil.copytree(dump_passes(folder)[0].parent, RECORDED / "tensor_dump", dirs_exist_ok=True)

    weights = write_weights(folder / "weights", "a")
    digest = digest_files([weights], folder / "cache")
    entry = (folder / "cache" / cache_entry_name(weights)).read_text()
    (RECORDED / "weight_digest.json").write_text(json.dumps({"digest": digest, "cache_entry": entry}) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
