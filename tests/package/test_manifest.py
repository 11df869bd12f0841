import re

import pytest

from accel.errors import PackageError, UnsupportedError
from accel.package import missing_features, read_manifest
from accel.package.manifest import Branch, Emit, Invoke, Loop, Sequence, walk
from tests.package.manifests import COUNTDOWN, write

BRANCH = "~/steps/0/steps/0"
ADD = f"{BRANCH}/cases/true"


def test_dialects_become_one_form(tmp_path):
    manifest = read_manifest(write(tmp_path))
    workflow = manifest.workflow
    assert [type(step) for _, step in walk(workflow.steps)] == [Loop, Branch, Invoke, Sequence, Invoke, Emit]
    start = workflow.inputs["start"]
    assert (start.contract.dtype, start.contract.rank, start.default) == ("float16", 1, 0.5)
    assert workflow.outputs["total"].contract.shape == workflow.components["add"].ports.inputs["a"].shape == (None,)
    assert workflow.state["sum"].class_ == "advisory"
    assert manifest.special_tokens.eos_token_id == (7, 9)
    assert missing_features(manifest) == []


def test_v1_special_tokens_and_the_flat_dialect(tmp_path):
    text = """
    package: {tokenizer: {special_tokens: {eos: {id: 2, content: </s>}, unk: {id: 0, content: <unk>}}}}
    model: {max_sequence_length: 16, io: {token_input: ids, kv_inputs: [k], kv_outputs: [new_k], kv_update: append}}
    kv_cache: {native_dtype: float32}
    """
    manifest = read_manifest(write(tmp_path, text=text))
    assert (manifest.pipeline, manifest.model.io.kv_inputs, manifest.special_tokens.eos_token_id) == (
        None,
        ("k",),
        (2,),
    )


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("colour", 1, "unknown field `colour`"),
        ("source", "x", "unknown field `source`"),
        ("~/inputs/ids/paged", True, "workflow.inputs.ids: unknown field `paged`"),
        ("~/inputs/ids/role/role", "poem", "inputs.ids.role.role: unknown value 'poem'"),
        ("~/inputs/ids/contract/rank", 3, "inputs.ids.contract: rank is 3"),
        ("~/inputs/ids/contract/dtype", "int65", "inputs.ids.contract: unknown dtype 'int65'"),
        ("~/inputs/limit/default", [1, 2], "inputs.limit.default: has 2 elements"),
        ("~/inputs/limit/default", None, "inputs.limit: a literal needs a default"),
        ("~/components/add/implementation", {"kind": "builtin", "graph": {}}, "add.implementation: unknown kind"),
        ("~/state/sum/recurrence", {"kind": "growing", "axis": 0}, "sum.recurrence: kind 'growing' needs"),
        ("~/state/sum/recurrence", {"kind": "bounded", "axis": 0, "max": "cap"}, "sum.recurrence.max: the value 'cap'"),
        ("~/state/sum/management", "runtime", "state.sum: management 'runtime' needs a release_boundary"),
        ("~/state/sum/service_group", "kv", "sum.service_group: there is no state group 'kv'"),
        ("~/state/sum/initializer", "ids", "state.sum.initializer: 'ids' is int64, not float16"),
        ("~/steps/0/carried/0/cell", "product", "steps[0].carried[0].cell: there is no cell 'product'"),
        ("~/steps/0/carried/0/next", "biased", "carried[0].next: the value 'biased' belongs to a loop body or branch"),
        ("~/steps/0/continue_when", "limit", "steps[0].continue_when: 'limit' is int32, not bool"),
        ("~/steps/1/kind", "yield", "workflow.steps[1]: invalid value 'yield' for `kind`"),
        ("~/steps/1/value", "next", "steps[1].value: the value 'next' belongs to a loop body"),
        ("~/steps/1/value", "bias", "steps[1].value: 'bias' may be absent"),
        ("~/steps/1/output", "sum", "steps[1].output: there is no output 'sum'"),
        ("~/steps/1/mode", None, "steps[1]: missing required field `mode`"),
        (f"{ADD}/component", "mul", "steps[0].steps[0].cases.true.component: there is no component 'mul'"),
        (f"{ADD}/inputs/a", "later", "cases.true.inputs.a: the value 'later' is not assigned"),
        (f"{ADD}/inputs/a", 3, "cases.true.inputs.a: expected `str`, got `int`"),
        (f"{ADD}/outputs/c", "start", "cases.true.outputs.c: 'start' is assigned a second time"),
        (f"{BRANCH}/outputs/next/default", None, "outputs.next: has no value for default"),
        (f"{BRANCH}/default/steps/0/outputs", {"w": "same"}, "outputs.w: there is no bound input 'w'"),
        ("schema_version", "v1.1", "special_tokens: a token given by its id alone needs schema_version v1.2"),
        ("schema_version", "soon", "'soon' is not a version"),
        ("model", {"io": {}}, "model.io: cannot stand beside"),
        ("generation", {"overrides": {"seed": {"input": "seed"}}}, "overrides.seed.input: there is no input"),
    ],
)
def test_errors_give_the_path(tmp_path, path, value, message):
    with pytest.raises(PackageError, match=rf"inference_metadata\.yaml: .*{re.escape(message)}"):
        read_manifest(write(tmp_path, {path: value}))


@pytest.mark.parametrize("version", ["v2", "1.10"])
def test_newer_versions_are_refused(tmp_path, version):
    with pytest.raises(UnsupportedError, match=f"not {version}"):
        read_manifest(write(tmp_path, text=COUNTDOWN.replace("v1.2", version)))


def test_fields_newer_than_the_version_are_refused(tmp_path):
    with pytest.raises(PackageError, match=r"inputs\.eos\.role: an EOS role needs schema_version v1\.2"):
        read_manifest(write(tmp_path, {"schema_version": "v1", "package": None}))


@pytest.mark.parametrize(
    ("path", "value", "feature"),
    [
        ("required_capabilities", ["telepathy"], "the capability 'telepathy'"),
        ("adapters", {"application_capability": "lora"}, "LoRA adapters"),
        ("~/state/sum/scope", "session", "session cells (pipeline.workflow.state.sum.scope)"),
        ("~/inputs/ids/contract/batch_layout/kind", "token_packed", "the token_packed layout"),
        ("~/components/add/implementation", {"kind": "adapter", "abi": "x.y", "version": "1"}, "the adapter 'x.y'"),
        ("profiles", {"p": {"kind": "transcription", "version": "1", "decoding": {"kind": "ctc"}}}, "ctc decoding"),
    ],
)
def test_missing_features_are_named(tmp_path, path, value, feature):
    (found,) = missing_features(read_manifest(write(tmp_path, {path: value, "~/components/add/ports": None})))
    assert found.startswith(feature)


def test_an_ignorable_profile_is_skipped_unread(tmp_path):
    assert read_manifest(write(tmp_path, {"profiles": {"p": {"requirement": "ignorable", "new": 1}}})).profiles == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path, encoding):
    path = write(tmp_path)
    expected = read_manifest(path)
    path.write_bytes(f"# é{COUNTDOWN}".replace("\n", "\r\n").encode(encoding))
    assert read_manifest(path) == expected


def test_anchors_and_merges(tmp_path):
    text = "model: {attention: &a {x: 1, y: no}, sharding: {<<: *a, x: 2}}"
    assert read_manifest(write(tmp_path, text=text)).model.sharding == {"x": 2, "y": "no"}


def chained(opening, closing):
    return "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} {opening.format(f'*a{n}')}{closing}\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("", "is empty", id="empty"),
        pytest.param("- a", "must hold a YAML mapping", id="list"),
        pytest.param("a: 1\nb: 2\na: 3", "line 3: the key 'a' appears twice", id="duplicate"),
        pytest.param("a:\n\tb: 1", r"line 2: .*'\\tb: 1'", id="tab"),
        pytest.param("a: [1", "line 2: ", id="unclosed"),
        pytest.param("a: 1\n---\nb: 2", "second document", id="two documents"),
        pytest.param("a: !!python/name:builtins.len", "tag .* is not allowed", id="tag"),
        pytest.param("a: &a [*a]", "inside its own anchor", id="cycle"),
        pytest.param("a: " + "[" * 150 + "]" * 150, "nest more than 100", id="deep"),
        pytest.param(chained("[{0}", "]"), "nest more than 100", id="deep through aliases"),
        pytest.param(chained("[{0}, {0}", "]"), "once its aliases are expanded", id="alias growth"),
        pytest.param("#" * (17 << 20), "larger than the limit of 16 MiB", id="large"),
    ],
)
def test_hostile_yaml_is_refused(tmp_path, text, message):
    with pytest.raises(PackageError, match=message):
        read_manifest(write(tmp_path, text=text))


def test_every_reference_manifest_validates(shared):
    paths = [path for folder in ("conformance", "exports", "seeds") for path in (shared / folder).rglob("*.yaml")]
    missing = {path.name: features for path in paths if (features := missing_features(read_manifest(path)))}
    assert len(paths) >= 33
    assert missing == {"05-wav2vec2-ctc.yaml": ["ctc decoding (profiles.transcription.decoding)"]}
