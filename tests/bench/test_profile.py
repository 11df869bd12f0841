import re

import jax
import jax.numpy as jnp
import pytest

from accel import SamplingParams
from accel.bench.profile import STAGES, _place, _scopes, _seconds_by_scope, profiled
from accel.errors import RequestError


def shares(report):
    return {name.rstrip(): float(share) for name, share in re.findall(r"^(.{60}) *[\d,.]+ +([\d.]+)%$", report, re.M)}


def test_generation_is_split_by_stage_and_node(tiny_llm, tmp_path, capsys):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    tiny_llm.generate([[1]], params, use_tqdm=False)
    with profiled(tmp_path / "new/folder"):
        tiny_llm.generate([[5, 6, 7]] * 6, params, use_tqdm=False)
    output = capsys.readouterr()
    found = shares(output.err)
    assert output.out == ""
    assert sum(found[stage] for stage in (*STAGES, "other")) == pytest.approx(100, abs=0.3)
    assert found["model"] > 0 and found["sample"] > 0
    assert any(name.startswith("  model.layers.*.") for name in found)
    (trace,) = tmp_path.glob("new/folder/plugins/profile/*/*.xplane.pb")
    assert b"model.layers.0.mlp.down_proj" in trace.read_bytes()


def test_a_device_plane_is_read_by_kernel_name(tmp_path):
    """A made-up GPU plane, with one kernel inside a CUDA graph, is joined to a real trace that holds the program."""
    function, x = jax.jit(jax.named_scope("sample")(lambda x: jnp.sort(x))), jnp.ones(9)
    with profiled(tmp_path):
        function(x).block_until_ready()
    trace = next(tmp_path.glob("plugins/profile/*/*.xplane.pb")).read_bytes()
    operations = ((number, *item) for number, program in _scopes(trace).items() for item in program.items())
    number, kernel, scope = next(x for x in operations if x[2] and x[2].startswith("jit(<lambda>)/sample/"))
    plane = jax.profiler.ProfileData.text_proto_to_serialized_xspace(f"""planes {{
        name: "/device:GPU:0"
        lines {{ events {{ metadata_id: 1 duration_ps: 2000000000
            stats {{ metadata_id: 1 str_value: "command_buffer" }}
            stats {{ metadata_id: 2 int64_value: {number} }} }} }}
        event_metadata {{ key: 1 value {{ id: 1 name: "{kernel}" }} }}
        stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_op" }} }}
        stat_metadata {{ key: 2 value {{ id: 2 name: "program_id" }} }} }}""")
    assert _seconds_by_scope(trace + plane) == {scope: pytest.approx(0.002)}


def test_an_idle_block_says_so(tmp_path, capsys):
    with profiled(tmp_path):
        pass
    assert "no work" in capsys.readouterr().err


def test_a_file_is_refused_as_the_folder_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RequestError, match="cannot hold a profile"), profiled(tmp_path / "file"):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("scope", "place"),
    [
        ("jit(f)/while/body/model//model/layers.12/mlp/MatMul/dot_general", ("model", "/model/layers.*/mlp/MatMul")),
        ("jit(f)/model/while/body/closed_call/h.3.up/cond/branch_2_fun/dot_general", ("model", "h.*.up")),
        ("jit(f)/model/h.0.attn/jit(attend)/while/body/exp", ("model", "h.*.attn")),
        ("jit(f)/model/h.0.norm/vmap(jit(norm))/mul", ("model", "h.*.norm")),
        ("jit(f)/model/gather", ("model", "(between nodes)")),
        ("jit(f)/while/cond/lt", ("other", "")),
    ],
)
def test_scopes_name_their_stage_and_node(scope, place):
    assert _place(scope) == place
