import json

import jax
import pytest

from accel_kernels import compile_for, settings

SHAPE = {"head_dim": 128, "itemsize": 2, "pool_itemsize": 2, "extras": 0}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    path = tmp_path / "tuned" / "settings.json"
    monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(path))
    return path


def prefill(arch=90, **changes):
    with compile_for(arch):
        return settings.lookup("attention_prefill", **SHAPE | changes)


def test_a_tuned_entry_applies_to_its_device_and_shape_class_only(table):
    default, others = prefill(), (prefill(80), prefill(head_dim=64))
    settings.save([default.entry("H100", block_keys=256)])
    settings.save([default.entry("H100", block_keys=16)])
    assert len(settings.read(table)) == 1
    assert dict(prefill().values) == dict(default.values) | {"block_keys": 16}
    assert (prefill(80), prefill(head_dim=64)) == others


def test_an_override_wins_and_traces_again():
    settings.save([prefill().entry(num_stages=5)])
    stages = jax.jit(lambda: prefill()["num_stages"])
    assert stages() == 5
    with settings.override(
        [{"kernel": "attention_prefill", "when": {"head_dim": [65, 128]}, "settings": {"num_stages": 1}}]
    ):
        assert stages() == 1
    assert stages() == 5


def entries(**values):
    return json.dumps({"version": 1, "entries": [{"kernel": "attention_prefill", "settings": values}]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "settings.json: tile settings are not valid JSON"),
        ('{"version": 0, "entries": []}', "settings.json: expected tile settings of version 1"),
        (entries(block_keys=48), "entry 0: setting 'block_keys' must be a power of two"),
        (entries(num_stages="3"), "entry 0: setting 'num_stages' must be an integer"),
        (entries(block_m=64), "has no setting 'block_m'"),
    ],
)
def test_a_damaged_table_is_refused(table, text, message):
    table.parent.mkdir()
    table.write_text(text)
    with pytest.raises(ValueError, match=message):
        prefill()


def test_a_user_with_no_home_gets_the_shipped_settings(monkeypatch):
    shipped = prefill()
    for name in ("ACCEL_KERNEL_SETTINGS", "XDG_CONFIG_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    assert prefill() == shipped
    with pytest.raises(OSError, match="no home folder"):
        settings.save([])
