"""Pictures, sound and text as inputs."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from builders import write_model
from conftest import SAMPLES
from decoders import stream
from PIL import Image

from stress.planning.configs import read_config
from stress.samples.media import Converter
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import ModelPlan
from stress.tensors.files import reading

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def converted(path, dtype, shape, **settings):
    converter = Converter(ModelPlan("m", "m", **settings), (TensorSpec("x", dtype, shape),), None)
    with reading(path):
        return converter.read(path, None)["x"]


def tone(hertz, rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def turned(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


FORMS = {
    "grey.png": Image.fromarray(GREY).save,
    "rgb.webp": lambda path: Image.fromarray(GREY).convert("RGB").save(path, lossless=True),
    "alpha.PNG": Image.fromarray(GREY).convert("RGBA").save,
    "palette.png": Image.fromarray(GREY).convert("P").save,
    "deep.png": Image.fromarray(GREY.astype(np.uint16) * 257).save,
    "turned.png": turned,
    "cmyk.jpg": lambda path: Image.fromarray(GREY).convert("CMYK").save(path, quality=100),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_picture_gives_the_same_pixels(tmp_path, name):
    FORMS[name](path := tmp_path / name)
    found = converted(path, "float32", ("n", 3, 4, 6))
    assert found.shape == (1, 3, 4, 6)
    np.testing.assert_allclose(found[0], [GREY / 255] * 3, atol=0.01 if "jpg" in name else 1e-6)


def test_a_picture_takes_the_inputs_layout_size_and_type(tmp_path):
    colour = np.zeros((10, 20, 4), np.uint8)
    colour[:, :10] = 255, 100, 0, 255  # the other half is transparent
    Image.fromarray(colour).save(path := tmp_path / "p.png")
    last = converted(path, "uint8", (2, 8, 8, 3), image_channels="bgr")
    assert (last.shape, last[1, 0, 0].tolist(), last[1, 0, 7].tolist()) == (
        (2, 8, 8, 3),
        [0, 100, 255],
        [255] * 3,
    )
    assert converted(path, "int8", (3, 8, 8))[:, 0, 0].tolist() == [127, -28, -128]
    assert converted(path, "float32", (1, 1, None, None)).shape == (1, 1, 224, 224)
    padded = converted(
        path, "float32", (1, 3, 8, 8), image_fit="pad", image_mean=(0.5,), image_std=(0.5,)
    )
    assert (padded[0, 0, 0, 0], padded[0, 0, 4, 0]) == (-1, 1)


@pytest.mark.parametrize(
    ("config", "columns"),
    [
        ({"size": {"shortest_edge": 8.0}, "crop_pct": 0.5}, slice(12, 20)),
        (
            {"size": {"height": 16, "width": 16}, "do_center_crop": 1, "crop_size": 8},
            slice(9, 24, 2),
        ),
    ],
)
def test_a_preprocessor_config_crops_the_middle_and_normalizes(tmp_path, config, columns):
    config = config | {"resample": 0}
    config |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    values = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
    Image.fromarray(values).save(path := tmp_path / "p.png")
    found = converted(path, "float32", ("b", "channels", "h", "w"), config=read_config(tmp_path))
    np.testing.assert_allclose(
        found[0].transpose(1, 2, 0), values[4:12, columns] / 63.75 - 2, atol=1e-5
    )


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16000), ("b.flac", 44100), ("c.wav", 8000)])
def test_sound_is_converted_to_the_models_rate_and_one_channel(tmp_path, name, rate):
    too_high = tone(15000, rate) / 2 * (rate > 32000)
    soundfile.write(path := tmp_path / name, np.stack([tone(440, rate) + too_high] * 2, 1), rate)
    np.testing.assert_allclose(converted(path, "float32", (1, "n"))[0], tone(440, 16000), atol=1e-3)


def test_broken_and_enormous_files_get_one_message(tmp_path):
    Image.fromarray(GREY).resize((300, 300)).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "empty.wav").touch()
    Image.new("1", (13000, 13000)).save(tmp_path / "vast.png")
    soundfile.write(tmp_path / "slow.wav", np.zeros(20000), 1)
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 16000)
    for file in set(tmp_path.iterdir()) - {whole}:
        with pytest.raises(InputError, match=file.name):
            converted(file, "float32", (1, "n") if file.suffix == ".wav" else (1, 3, 8, 8))
    with pytest.raises(InputError, match="no input takes a picture: x is float32 1x12"):
        converted(whole, "float32", (1, 12))


@pytest.mark.oldest
def test_a_run_takes_pictures_sound_and_text_and_says_what_it_did(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/README.txt").write_text("Holiday")
    for number in range(3):
        Image.fromarray(GREY * number).save(tmp_path / f"photos/{number}.jpg")
    soundfile.write(tmp_path / "speech.flac", tone(300, 48000), 48000)
    (tmp_path / "story.txt").write_bytes(b"\xef\xbb\xbfThe lamp\r\nwas red\r\n")
    shutil.copytree(SAMPLES / "decoder", tmp_path / "lm")
    inputs = ["--input", "cnn:photos", "--input", "vad:speech.flac", "--input", "lm:story.txt"]
    result = cli(SAMPLES / "cnn.onnx", stream(tmp_path / "vad.onnx"), "lm", *inputs, "-c", 20)
    pictures, sound, text = result.passed().report["models"]
    assert (pictures["samples"]["from_files"], sound["info"]["wiring"]["steps"]) == (3, 16)
    assert text["generation"]["prompt"] == "the lamp was red"
    for words in ("stretched to 64x64", "converted from 48000", "chunks of 512", "tokenizer.json"):
        assert words in result.out


def test_a_model_that_is_told_its_rate_gets_sound_at_that_rate(cli, tmp_path):
    text = "(float[1,n] x, int64 sr) => (float[1,n] y, int64 told) { y = Neg(x) told = Abs(sr) }"
    model = write_model(tmp_path / "m.onnx", text)
    soundfile.write(tmp_path / "a.wav", tone(440, 44100), 44100)
    cli(
        model, "--input", "a.wav", "--sample-rate", 8000, "--save-samples", "saved", "-c", 1
    ).passed()
    saved = np.load(tmp_path / "saved/m/inputs/0000.npz")
    assert (saved["x"].shape, saved["sr"]) == ((1, 4000), 8000)
