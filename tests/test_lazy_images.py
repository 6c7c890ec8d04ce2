"""Lists of image files, and reading the images batch by batch."""

import numpy as np
import pytest
import torch
from support import read, run, sha, write_images

import fedloom
from fedloom import codec
from fedloom.data import images
from fedloom.tasks.augment import distort
from fedloom.tasks.examples import LazyPixels

JOB = {"rounds": 2, "data.image_size": [12, 12], "train.augment": "strong-flip", "clients.count": 2}


@pytest.fixture
def listed(tmp_path):
    folder = write_images(tmp_path / "my images", 20)
    lines = [f"{path.relative_to(tmp_path)} {int('light' in path.parts)}" for path in sorted(folder.glob("*/*"))]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    return tmp_path / "list.txt"


@pytest.mark.parametrize(
    "saved", [lambda text: text.replace("\n", "\r\n") + "\r\n\r\n", lambda text: "\ufeff" + text.replace("g ", "g\t")]
)
@pytest.mark.parametrize("task", [None, "image-classification"])
def test_a_list_reads_the_same_however_it_is_saved(listed, saved, task):
    expected = read(listed)
    listed.write_text(saved(listed.read_text()), newline="")
    found = read(listed, task=task)
    assert len(found) == 40 and found.column("image").files.tolist() == expected.column("image").files.tolist()
    assert found.texts("label") == ["0"] * 20 + ["1"] * 20


def test_a_line_that_names_no_image_is_refused(listed):
    listed.write_text(listed.read_text() + "\n\nnotes.pdf 1")
    with pytest.raises(fedloom.FedloomError, match=r"list.txt, row 42: it should hold an image's path"):
        read(listed)


@pytest.mark.parametrize("settings", [{}, {"runtime.workers": 2}, {"runtime.name": "grpc", "clients.count": 3}])
def test_lazy_reading_gives_the_same_model(listed, settings):
    job = JOB | settings | {"data.train": listed}
    assert sha(run(job | {"data.lazy_images": True})) == sha(run(job))


def test_a_large_set_is_never_decoded_whole(listed, monkeypatch):
    expected, sizes, decode = sha(run(JOB | {"data.train": listed})), [], images.decode_all

    def watched(files, shape, *others):
        sizes.append(len(files))
        return decode(files, shape, *others)

    monkeypatch.setattr(images, "decode_all", watched)
    monkeypatch.setattr(images, "_MOST_DECODED_BYTES", 10 * 3 * 12 * 12)
    monkeypatch.setattr(images, "_BLOCK", 8)
    monkeypatch.setattr("fedloom.tasks.features._GLANCE_IMAGES", 8)
    assert sha(run(JOB | {"data.train": listed})) == expected and max(sizes) == 8


def test_a_damaged_test_image_is_found_before_training(listed, tmp_path):
    test = write_images(tmp_path / "test", 40, classes=("0", "1"))
    (damaged := test / "1" / "38.JPG").write_bytes(damaged.read_bytes()[:-60])
    with pytest.raises(fedloom.FedloomError, match=r"38.JPG cannot be read"):
        run(JOB | {"data.train": listed, "data.test": test, "data.lazy_images": True}, out=tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_lazy_pixels_can_be_sent_to_other_ranks(listed):
    first, second = read(listed).column("image").files[:2]
    lazy = LazyPixels([str(first), second.read_bytes()], [3, 8, 8], False)
    sent = codec.decode(bytearray(b"".join(codec.encode(lazy))))
    assert np.array_equal(sent.take(np.array([1, 0])), lazy.take(np.array([0, 1]))[::-1])


@pytest.mark.parametrize("shape", [(40, 3, 32, 32), (40, 1, 5, 9), (1, 4, 1, 1)])
def test_strong_views_do_not_depend_on_the_unit_and_mix_no_images(shape):
    def view(batch):
        return distort(batch.clone(), np.random.default_rng(0))

    batch = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(view(255 * batch - 100), 255 * view(batch) - 100, atol=1e-2)
    assert torch.equal(view(torch.cat([batch[:1] * 9, batch[1:]]))[1:], view(batch)[1:])
    assert shape[0] == 1 or (view(batch) != batch).flatten(1).any(1).float().mean() > 0.8
