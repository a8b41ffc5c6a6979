"""Files as people keep them read like clean ones."""

import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fgan_train.data import image_folders, open_source

RAMP = np.add.outer(np.arange(16) * 12, np.arange(16) * 3).astype(np.uint8)


def rotated_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {} if path.suffix == ".tif" else {"quality": 100}
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif, **options)


def rotated_with_a_malformed_tag(path):
    """The resolution is text, where a fraction belongs."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif, quality=100)


def black_with_alpha(path):
    Image.fromarray(np.stack([0 * RAMP] * 3 + [255 - RAMP], axis=2)).save(path)


FORMS = {
    "grey.png": lambda path: Image.fromarray(RAMP).save(path),
    "deep/er/UPPER.PNG": lambda path: Image.fromarray(RAMP).convert("RGB").save(path),
    "palette.gif": lambda path: Image.fromarray(RAMP).convert("P").save(path),
    "sixteen.png": lambda path: Image.fromarray(RAMP.astype(np.uint16) * 257).save(path),
    "sixteen.tif": lambda path: Image.fromarray(RAMP.astype(np.uint16) * 257).save(path),
    "float.tiff": lambda path: Image.fromarray(RAMP / np.float32(255)).save(path),
    "cmyk.jpg": lambda path: Image.fromarray(RAMP).convert("CMYK").save(path, quality=100),
    "wide é.bmp": lambda path: Image.fromarray(np.pad(RAMP, [(0, 0), (5, 5)])).save(path),
    "large.png": lambda path: Image.fromarray(RAMP).resize((160, 160), Image.BICUBIC).save(path),
    "phone.JPEG": rotated_by_exif,
    "scan.tif": rotated_by_exif,
    "edited.jpg": rotated_with_a_malformed_tag,
    "no exif.png": lambda path: Image.fromarray(RAMP).save(path, exif=b"Exif\0\0nothing to read"),
    "experiment/frame.png": lambda path: Image.fromarray(RAMP).save(path),
    "alpha.png": black_with_alpha,
}


@pytest.fixture
def folder(tmp_path):
    for name, write in FORMS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name)
    for stray in (
        "notes.txt",
        "Thumbs.db",
        "._grey.png",
        ".cache/a.png",
        "experiment/run.json",
        "run/run.json",
        "run/checkpoint.pt",
        "run/a.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    return tmp_path


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_every_form_reads_as_the_same_picture(folder, fits_in_memory, monkeypatch):
    monkeypatch.setattr(image_folders, "MEMORY_LIMIT", 2**30 * fits_in_memory)
    source = open_source(folder)
    source.stored.preload()
    assert (source.stored._decoded is not None) == fits_in_memory
    expected = torch.tensor(RAMP / 255).float().expand(len(FORMS), 3, 16, 16)
    torch.testing.assert_close(source.read(range(len(source))), expected, atol=2.5 / 255, rtol=0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RAMP).save(tmp_path / "x.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "x.png"))
    np.testing.assert_array_equal(
        image_folders.read_image(tmp_path / "x.png", (1, 16, 16))[0], expected
    )


def test_a_transparent_grey_of_16_bits_is_white(tmp_path):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "x.png", transparency=12 * 257)
    pixels = image_folders.read_image(tmp_path / "x.png", (1, 16, 16))[0]
    np.testing.assert_array_equal(pixels, np.where(RAMP == 12, 255, RAMP))


def test_grey_folders_stay_grey_and_sub_folders_are_classes(tmp_path):
    for name in ("cat/1.png", "cat/old/2.png", "007/3.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        FORMS["sixteen.png"](tmp_path / name)
    source = open_source(tmp_path, size=12)
    assert source.encoding.shape == (1, 12, 12)
    assert [source.classes[label] for label in source.labels] == ["007", "cat", "cat"]


def test_broken_images_are_all_named(folder):
    (folder / "cut.png").write_bytes((folder / "large.png").read_bytes()[:200])
    (folder / "empty.jpg").touch()
    for index in range(12):
        (folder / f"a{index}.png").write_text("no image")
    with pytest.raises(ValueError, match=r"(?s)(a\d+\.png; .*){12}cut\.png.*empty\.jpg"):
        open_source(folder).stored.preload()


def test_idx_files(idx_folder):
    for unpacked in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"):
        (idx_folder / unpacked).mkdir()
    source = open_source(idx_folder)
    assert (len(source), len(source.held_out), source.classes) == (300, 60, ["0", "1", "2"])
    for part in (source, source.held_out):
        bands = part.read(range(len(part)))[:, 0, :27].unflatten(1, (3, 9)).mean((2, 3))
        assert bands.argmax(1).tolist() == part.labels.tolist()
    path = idx_folder / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="train-images-idx3-ubyte"):
        open_source(idx_folder)


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x,
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: np.asfortranarray(x / 255),
        lambda x: (x / 127.5 - 1).astype(">f4"),
        lambda x: x.astype(np.uint16) * 257,
    ],
)
def test_arrays_of_images_in_any_layout_and_range(store, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 3, 8, 10), dtype=np.uint8)
    np.save(tmp_path / "x.npy", store(pixels))
    source = open_source(tmp_path / "x.npy")
    encoded = source.read(range(9))
    np.testing.assert_allclose(encoded, pixels / 255, atol=1e-6)
    np.testing.assert_allclose(source.encoding.decode(encoded), store(pixels), rtol=1e-6, atol=1e-6)


def test_tables_are_standardised_without_losing_digits(table):
    source = open_source(table)
    encoded = source.read(range(600))
    np.testing.assert_allclose(encoded.std(0, correction=0), [1, 1, 0], atol=1e-5)
    np.testing.assert_allclose(source.encoding.decode(encoded), np.load(table), rtol=1e-9)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1.0], [np.nan], [2.0]]), "NaN or infinite values in row 1"),
        (np.array([{}, {}]), r"\.npy file of numbers"),
        (np.array(["a", "b"]), "real numbers"),
        (np.zeros((1, 4)), "too few samples"),
    ],
)
def test_bad_arrays_are_named(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path / "x.npy")


def test_an_unreadable_folder_is_named_unless_the_system_made_it(tmp_path, monkeypatch):
    # Through a stand-in, since permissions do not stop root.
    def scandir(path, real=os.scandir):
        if os.path.basename(path) in ("private", "lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    for name in ("a.png", "b.png"):
        Image.fromarray(RAMP).save(tmp_path / name)
    monkeypatch.setattr(os, "scandir", scandir)
    (tmp_path / "lost+found").mkdir()
    assert len(open_source(tmp_path)) == 2
    (tmp_path / "private").mkdir()
    with pytest.raises(ValueError, match=r"private \(Permission denied\)"):
        open_source(tmp_path)
