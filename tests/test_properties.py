"""Comparison, quantization, histograms and parsers, against slow and plain definitions."""

import json
import math
from array import array
from fractions import Fraction

import numpy as np
import onnx
import pytest
from builders import write_model
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

from stress.engine.meter import fold
from stress.graph.mapped import without_weights
from stress.graph.pieces import Scope
from stress.planning.options import OPTIONS, TAKE_PATHS
from stress.schema import units
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.histogram import merged
from stress.schema.plan import Scaling, Tolerance
from stress.tensors.conform import converted
from stress.tensors.differences import Band, difference, same_bits
from stress.tensors.formats import write_npz
from stress.tensors.packing import packed, unpacked
from stress.tensors.poison import poison_for
from stress.tensors.quantize import dequantize, quantize
from stress.tensors.types import ELEMENT_TYPES, from_raw, numpy_dtype, raw_size, to_raw, widened
from stress.verdict.causes import round_up

NUMERIC = [name for name in ELEMENT_TYPES if name not in ("string", "bool")]
PLAIN = st.sampled_from([name for name in NUMERIC if ELEMENT_TYPES[name].in_numpy])
TOLERANCES = st.builds(
    Tolerance, st.sampled_from([0, 1e-6, 0.5, 3]), st.sampled_from([0, 1e-6, 0.25])
)


@st.composite
def raw_tensors(draw):
    dtype = draw(st.sampled_from(NUMERIC))
    size = raw_size(dtype, (2, 4))
    return dtype, draw(st.binary(min_size=size, max_size=size))


@given(raw_tensors(), st.integers(0, 10**6))
def test_any_flipped_bit_of_any_type_is_found_in_its_place(tensor, bit):
    dtype, raw = tensor
    bit %= 8 * len(raw)
    flipped = (int.from_bytes(raw, "little") ^ 1 << bit).to_bytes(len(raw), "little")
    expected = from_raw(raw, dtype, (2, 4))
    assert to_raw(expected) == raw
    assert difference("y", expected, expected.copy(), None) is None
    (element,) = difference("y", expected, from_raw(flipped, dtype, (2, 4)), None).elements
    assert element.index == divmod(bit // ELEMENT_TYPES[dtype].bits, 4)


@given(PLAIN.flatmap(lambda dtype: arrays(dtype, 2)), TOLERANCES)
def test_a_tolerance_is_two_sided_and_nan_equals_no_number(pair, tolerance):
    wanted, got = pair.tolist()
    found = difference("y", pair[:1], pair[1:], tolerance)
    if not (math.isfinite(wanted) and math.isfinite(got)):
        assert (found is None) == (wanted == got or (math.isnan(wanted) and math.isnan(got)))
        return
    gap = abs(Fraction(got) - Fraction(wanted))
    allowed = Fraction(tolerance.atol) + Fraction(tolerance.rtol) * abs(Fraction(wanted))
    if gap == 0 or abs(gap - allowed) > allowed / 10**12 + Fraction(1e-320):
        assert (found is None) == (gap <= allowed)
    if found and found.atol_needed and found.atol_needed < 1e300:
        assert (
            difference("y", pair[:1], pair[1:], Tolerance(atol=round_up(found.atol_needed))) is None
        )


@given(
    st.sampled_from(["float32", "float64"]).flatmap(lambda d: arrays(d, 3)),
    TOLERANCES,
    st.integers(-3, 3),
)
def test_the_fast_band_never_accepts_what_the_full_check_rejects(expected, tolerance, steps):
    band = Band(expected, tolerance)
    if (np.abs(expected) < 1e30).all():
        assert band.holds(expected)
    with np.errstate(all="ignore"):
        for edge in (band.low, band.high):
            actual = edge + steps * np.spacing(edge)
            assert not band.holds(actual) or difference("y", expected, actual, tolerance) is None


@given(arrays("float32", 3, elements=st.floats(-1e3, 1e3, width=32)), st.sampled_from([-1, 1]))
def test_the_fast_band_accepts_what_is_well_inside_the_tolerance(expected, side):
    band, slack = Band(expected, Tolerance(0.5, 0.25)), 0.5 + np.abs(expected) / 4
    assert band.holds(expected + side * 0.99 * slack)
    assert not band.holds(expected + side * 1.01 * slack)


@given(raw_tensors())
def test_poison_differs_in_every_element(tensor):
    expected = from_raw(tensor[1], tensor[0], (2, 4))
    poison = from_raw(to_raw(poison_for(expected)), tensor[0], (2, 4))
    assert difference("y", expected, poison, None).differing == 8


@pytest.mark.parametrize(
    ("dtype", "raw", "values"),
    [
        ("int4", b"\xf1\x08", [1, -1, -8]),
        ("uint4", b"\xf1\x08", [1, 15, 8]),
        ("int2", b"\x39", [1, -2, -1, 0]),
        ("uint2", b"\x39", [1, 2, 3, 0]),
        ("float4_e2m1fn", b"\xf1", [0.5, -6]),
    ],
)
def test_types_narrower_than_a_byte_are_packed_from_the_low_bits_up(dtype, raw, values):
    unpacked = from_raw(raw, dtype, (len(values),))
    assert (widened(unpacked).tolist(), to_raw(unpacked)) == (values, raw)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (np.array([2**62]), np.array([2**62 + 1])),
        (np.array([-(2**63)]), np.array([2**63 - 1])),
        (np.array([True]), np.array([False])),
        (np.array(["a"], object), np.array(["b"], object)),
        (np.zeros(2, np.float32), np.zeros(2, np.int32)),
        (np.zeros((1, 2)), np.zeros((2, 1))),
        ([np.zeros(1)], [np.zeros(1), np.zeros(1)]),
        ([{1: 0.0}], [{2: 0.0}]),
        ([{1: 0.0}], [{1: 0.75}]),
        (None, []),
    ],
)
def test_no_type_or_structure_slips_through_a_tolerance(expected, actual):
    assert difference("y", expected, actual, Tolerance(atol=0.5))


def test_a_zeros_sign_counts_bit_for_bit_but_not_by_value():
    for plus, minus in ((np.zeros(1), -np.zeros(1)), ({1: 0.0}, {1: -0.0})):
        assert difference("y", plus, minus, None)
        assert not difference("y", plus, minus, Tolerance())


def test_quantization_rounds_ties_to_even_and_clamps():
    real = np.array(
        [0.25, 0.75, 1.25, -0.25, -0.75, 63.25, 63.75, -64, 127.25, 127.75, 1e38], np.float32
    )
    assert quantize(real, "int8", Scaling(0.5)).tolist() == [
        0,
        2,
        2,
        0,
        -2,
        126,
        127,
        -127,
        127,
        127,
        127,
    ]
    assert quantize(real, "uint8", Scaling(0.5)).tolist() == [
        0,
        2,
        2,
        0,
        0,
        126,
        128,
        0,
        254,
        255,
        255,
    ]
    assert quantize(real[7:8], "int8", Scaling(0.5, -5)).tolist() == [-128]


@given(
    st.floats(-1e4, 1e4, width=32),
    st.floats(2**-10, 64, width=32),
    st.sampled_from(["int8", "uint8"]),
)
def test_quantization_follows_its_rule(value, scale, dtype):
    low, high = (-127, 127) if dtype == "int8" else (0, 255)
    steps = min(high, max(low, round(float(np.float32(value) / np.float32(scale)))))
    narrow = quantize(np.array([value], np.float32), dtype, Scaling(scale))
    assert narrow.tolist() == [steps]
    assert dequantize(narrow, Scaling(scale))[0] == np.float32(steps) * np.float32(scale)


@given(PLAIN.flatmap(lambda dtype: from_dtype(np.dtype(dtype))), PLAIN)
def test_a_conversion_changes_no_integer_and_never_overflows(value, dtype):
    number = value.item()
    with np.errstate(all="ignore"):
        if "int" in dtype:
            limits = np.iinfo(dtype)
            fits = math.isfinite(number) and number % 1 == 0 and limits.min <= number <= limits.max
            wanted = int(number) if fits else None
        else:
            wanted = value.astype(dtype).item()
            overflows = math.isfinite(number) and not math.isfinite(wanted)
            fits = wanted == number if isinstance(number, int) else not overflows
    if fits:
        np.testing.assert_equal(
            converted(np.array([value]), TensorSpec("x", dtype, None)).item(), wanted
        )
    else:
        with pytest.raises(InputError):
            converted(np.array([value]), TensorSpec("x", dtype, None))


@given(st.lists(st.lists(st.integers(200, 10**11), min_size=1), min_size=1))
def test_merged_histograms_give_percentiles_within_a_percent(batches):
    every = sorted(time for batch in batches for time in batch)
    latency = merged(fold(array("q", batch)) for batch in batches).summary()
    assert (latency.min, latency.max) == (every[0] / 1e6, every[-1] / 1e6)
    for name, per_mille in (("p50", 500), ("p99", 990), ("p999", 999)):
        true = every[-(-per_mille * len(every) // 1000) - 1]
        assert getattr(latency, name) == pytest.approx(true / 1e6, rel=0.01)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 999))
def test_durations_add_up(hours, minutes, ms):
    assert units.parse_seconds(f"{hours}h{minutes}m {ms}MS") == pytest.approx(
        hours * 3600 + minutes * 60 + ms / 1e3
    )


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("64k", 65536), ("1.5 GiB", 3 << 29), ("2MB", 2 << 20)]
)
def test_sizes_are_powers_of_1024(text, size):
    assert units.parse_bytes(text) == size


@given(st.text("0123456789eE.-+x,:=<> /%smhp9na\n²", max_size=14) | st.text(max_size=8))
def test_any_text_is_parsed_or_refused_with_a_message(text):
    for option in OPTIONS:
        if option.parse not in TAKE_PATHS:
            settings = {}
            try:
                option.apply(settings, text, None, option.flag)
            except InputError as error:
                assert str(error).startswith(option.flag)
            else:
                assert settings[option.field] == settings[option.field]  # never NaN


@given(st.lists(st.integers(0, 40_000), max_size=4), st.integers(0, 9))
def test_a_model_read_without_its_weights_still_has_them(tmp_path_factory, sizes, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "mapped.onnx"
    tensors = {f"w{n}": rng.random(size, np.float32) for n, size in enumerate(sizes)}
    write_model(path, "(float[1] x) => (float[1] y) { y = Elu<alpha=0.5>(x) }", **tensors)
    model, whole = without_weights(path.read_bytes(), path.name), onnx.load(path)
    scope = Scope(model, model.graph, path.parent)
    assert all(np.array_equal(scope.constant(name), value) for name, value in tensors.items())
    del model.graph.initializer[:], whole.graph.initializer[:]
    assert model == whole


SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)
TENSORS = st.one_of(
    arrays(st.sampled_from(["float32", "float16", "int64", "bool"]), SHAPES),
    arrays("uint16", SHAPES).map(lambda bits: bits.view(numpy_dtype("bfloat16"))),
    arrays(object, SHAPES, elements=st.text()),
)
MAPS = st.dictionaries(st.integers(0, 9) | st.text(), st.floats())


@given(st.none() | TENSORS | MAPS | st.lists(TENSORS | MAPS, max_size=3))
def test_a_value_crosses_to_another_process_bit_for_bit(value):
    assert same_bits(value, unpacked(packed({"x": value}))["x"])


@given(st.lists(arrays("float32", SHAPES), max_size=3))
def test_a_sequence_is_saved_as_one_string_of_json(tmp_path_factory, tensors):
    write_npz(file := tmp_path_factory.getbasetemp() / "sequence.npz", {"y": tensors})
    assert np.load(file)["y"].item() == json.dumps([tensor.tolist() for tensor in tensors])
