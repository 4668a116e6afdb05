"""Block settings reach the implementation, and change no result."""

import jax
import pytest

import jaxops
from jaxops._dispatch.tuning import tunable_operators
from tests.support.devices import H100, V5E, on
from tests.support.growth import USUAL, at_size
from tests.support.implementations import running, skip_if_jax_is_too_old_for
from tests.support.marks import in_ci, in_the_rest
from tests.support.operator_table import ALL, assert_close, expected, expected_gradient

pytestmark = pytest.mark.usefixtures("quick_compiles")
SETTINGS = {name: tunable_operators(name) for name in ("gpu", "tpu", "xla")}
DEVICES = {"gpu": H100, "tpu": V5E, "xla": ("cpu", "cpu")}
DECODE = {"B": 64, "T": 1, "K": 1024}
SIZES = {"paged_attention": DECODE, "top_k": DECODE | {"S": 1 << 20}}
SIZES |= {"quant_rms_norm": {"D": 1024}, "sparse_attention": {"G": 1}, "indexer_kl_loss": {"G": 1}}
SIZES["paged_sparse_attention"] = DECODE | {"D": 512}  # Only wide values are fetched in halves.
# Only a small job is split into waves.
SIZES["range_attention"] = {"B": 1, "T": 256, "H": 16, "G": 2}
SIZES["block_indexer"] = {"B": 1, "T": 1024, "S": 1 << 18}


def each(names):
    def marks(name):
        return [] if name == "xla" else [pytest.mark.kernel, in_the_rest]

    pairs = [pytest.param(name, operator, marks=marks(name)) for name in names for operator in SETTINGS[name]]
    return pytest.mark.parametrize(("name", "operator"), pairs)


@each(SETTINGS)
@in_ci
def test_each_setting_changes_the_program(name, operator):
    skip_if_jax_is_too_old_for(name)
    sizes = {"T": 8192, "N": 4096, "H": 64, "G": 8} | SIZES.get(operator, {})

    def program(**settings):
        prefill = {"T": 256} if "cluster" in settings else {}  # In decode no two blocks read the same tile.
        call, arguments = at_size(operator, USUAL | sizes | prefill)
        if operator == "sum":
            call, arguments = jaxops.sum, (arguments[1]["x"],)
        with on(DEVICES[name]), jaxops.use_implementation(jaxops.Tuned(name, **settings)):
            return str(jax.make_jaxpr(call)(*arguments))

    for setting, values in SETTINGS[name][operator].items():
        changes = program(**{setting: values[0]}) != program(**{setting: values[-1]})
        assert changes, setting


@in_the_rest
@each(SETTINGS)
@pytest.mark.parametrize("end", [0, -1], ids=["least", "most"])
def test_settings_change_no_result(name, operator, end):
    op, settings = ALL[operator], {x: values[end] for x, values in SETTINGS[name][operator].items()}
    with running(name), jaxops.use_implementation(jaxops.Tuned(name, **settings)):
        assert_close(op(op.arguments()), expected(operator))
        if op.derivative == "reverse":
            assert_close(op.gradient(op.arguments()), expected_gradient(operator))


def test_a_call_refuses_a_setting_that_it_lacks_and_a_context_skips_it():
    op, tuned = ALL["paged_attention"], jaxops.Tuned("xla", keys=512, elements=1 << 18)
    with pytest.raises(ValueError, match=r"implementation is Tuned.*paged_attention takes .*'keys'"):
        op(op.arguments() | {"implementation": tuned})
    with jaxops.use_implementation(tuned):
        (choice,) = jaxops.explain(op, op.arguments())
    assert (choice.implementation, choice.reason) == ("xla", "named by use_implementation, keys=512")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("reference", {}, "implementation is 'reference'"),
        ("gpu", {"stage": 2}, "no setting stage; it has .*'stages'"),
        ("gpu", {"stages": 9}, r"stages is 9; expected one of \[2, 3, 4\]"),
        ("gpu", {"stages": 2.0}, "stages is 2.0"),
    ],
)
def test_a_wrong_setting_is_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxops.Tuned(name, **settings)
