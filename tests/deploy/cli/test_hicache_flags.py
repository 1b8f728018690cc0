"""The validation of the HiCache flags, and the secrecy of the Redis password."""

import pytest

from twostroke.common.config.base import public_values
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.errors import SetupError
from twostroke.deploy.cli.main import parse
from twostroke.deploy.worker.build_hicache import HiCacheBuilder

ON = "--enable-hierarchical-cache"
FILES = f"{ON} --hicache-storage-backend file"
REDIS = f"{ON} --hicache-storage-backend valkey --hicache-storage-path"


def settings_of(flags):
    return parse(["serve", "--model", "m", *flags.split()])[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hicache-size 2", f"--hicache-size needs {ON}"),
        ("--hicache-storage-backend file", f"needs {ON}"),
        (f"{ON} --hicache-storage-path pages", "needs --hicache-storage-backend"),
        ("--disaggregation-decode-enable-offload-kvcache", "needs --hicache-storage-backend"),
        (f"{ON} --disable-radix-cache", "--disable-radix-cache"),
        (f"{FILES} --hicache-storage-path redis://:hush@127.0.0.1", "needs a folder"),
        (f'{FILES} --hicache-storage-backend-extra-config {{"password":"hush"}}', "not supported"),
        (f"{REDIS} redis://:hush@127.0.0.1", "TWOSTROKE_REDIS_PASSWORD"),
        (f"{REDIS} redis://127.0.0.1?password=hush", "TWOSTROKE_REDIS_PASSWORD"),
        (f"{REDIS} redis://me:hush/x@127.0.0.1", "needs --hicache-storage-path redis://"),
        (f"{REDIS} 127.0.0.1:1", "needs --hicache-storage-path redis://"),
        (f"{REDIS} redis://127.0.0.1 --hicache-storage-size 1", "maxmemory"),
        (f"{REDIS} redis://127.0.0.1 --hicache-storage-password hush", "unrecognized argument"),
    ],
)
def test_flags_that_would_have_no_effect_or_show_a_password_are_refused(flags, cause, capsys):
    with pytest.raises(SystemExit):
        settings_of(flags)
    assert cause in (error := capsys.readouterr().err) and "hush" not in error


def test_the_password_comes_from_the_environment_alone_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("TWOSTROKE_REDIS_PASSWORD", "hush")
    settings = settings_of(f"{REDIS} redis://127.0.0.1")
    assert settings.hicache.hicache_storage_password == "hush"
    assert "hush" not in f"{settings} {public_values(settings)}"


def test_sglangs_variable_names_the_folder_and_one_that_cannot_be_made_fails_at_once(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "file" / "pages"))
    assert settings_of(ON).hicache.hicache_storage_path is None
    with pytest.raises(SetupError, match=r"--hicache-storage-path cannot be used: .*Not a directory"):
        HiCacheBuilder(settings_of(FILES), Ranks(), tmp_path)


def test_certificates_that_cannot_be_read_fail_at_once(tmp_path):
    flags = f"{REDIS} rediss://127.0.0.1 --ssl-ca-certs {tmp_path}/none --allowed-peers 127.0.0.2"
    with pytest.raises(SetupError, match="cannot load --ssl-ca-certs"):
        HiCacheBuilder(settings_of(flags), Ranks(), tmp_path)


def test_hicache_ratio_together_with_hicache_size_logs_a_warning(tmp_path, caplog):
    HiCacheBuilder(settings_of(f"{ON} --hicache-ratio 3 --hicache-size 1"), Ranks(), tmp_path)
    assert "--hicache-ratio has no effect" in caplog.text
