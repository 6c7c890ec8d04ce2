import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import read, run, sha, write_images

from fedloom import FedloomError
from fedloom.data.images import pixels, usual_shape

JOB = {"rounds": 3, "model": "linear", "train.lr": 0.01}
GREY = np.arange(6 * 8, dtype=np.uint8).reshape(6, 8) * 5


def test_every_mode_gives_the_same_pixels(tmp_path):
    image = Image.fromarray(GREY)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "grey.png")
    image.convert("RGB").save(tmp_path / "colour.bmp")
    image.convert("P").save(tmp_path / "palette.png")
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "print.tiff")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    table = read(tmp_path)
    assert usual_shape(table, "image", 64) == [3, 6, 8]
    assert (pixels(table, "image", [3, 6, 8]) == GREY[None, :, :, None]).all() and len(table) == 7


def test_transparent_parts_become_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (pixels(read(tmp_path), "image", [3, 2, 2]) == 255).all()


def test_class_folders_with_stray_and_unlabelled_files(tmp_path, caplog):
    folder = write_images(tmp_path / "photos")
    expected = sha(run(JOB, train=folder))
    for name in ("dark/Thumbs.db", "dark/._1.png", "light/notes.txt", ".DS_Store"):
        (folder / name).write_text("x")
    Image.fromarray(GREY).save(folder / "loose.png")
    result = run(JOB, train=folder)
    assert sha(result) == expected and "notes.txt" in caplog.text
    assert result.summary["rows"] == {"train": 19, "test": 5, "unlabeled": 1}
    assert result.summary["test"]["accuracy"] == 1
    assert sha(run(JOB, train=f"{folder}/*/*.*")) == expected


def test_a_folder_for_each_client(tmp_path):
    for seed, site in enumerate(["north", "south", "west"]):
        write_images(tmp_path / site, count=5 + 5 * seed, seed=seed)
    for source in (tmp_path, f"{tmp_path}/*"):
        clients = run(JOB, train=source).summary["details"]["clients"]
        assert [(c["name"], c["rows"], c["test_rows"]) for c in clients] == [
            ("north", 8, 2),
            ("south", 16, 4),
            ("west", 24, 6),
        ]


def test_a_table_of_paths_and_parquet_give_the_folders_model(tmp_path):
    table = read(write_images(tmp_path / "photos"))
    files, labels = table.column("image").files, table.text("label").values()
    paths = [str(file.relative_to(tmp_path)).replace("/", "\\") for file in files]
    pd.DataFrame({"file": paths, "label": labels}).to_csv(tmp_path / "list.csv", index=False)
    stored = [{"bytes": file.read_bytes(), "path": None} for file in files]
    pd.DataFrame({"img": stored, "label": labels}).to_parquet(tmp_path / "rows.parquet")
    assert len({sha(run(JOB, train=tmp_path / name)) for name in ("photos", "list.csv", "rows.parquet")}) == 1
    files[3].unlink()
    with pytest.raises(FedloomError, match=r"list\.csv, row 5: the image .*3\.png is missing"):
        run(JOB, train=tmp_path / "list.csv")


def test_a_changed_or_moved_image_stops_a_resume(tmp_path):
    folder = write_images(tmp_path / "photos")
    run(JOB, train=folder, out=tmp_path / "out")
    (folder / "dark" / "11.png").rename(folder / "light" / "00.png")
    with pytest.raises(FedloomError, match=r"data\.train .* has changed"):
        run(JOB, train=folder, out=tmp_path / "out")


def vast():
    content = io.BytesIO()
    Image.new("1", (12_000, 11_000)).save(content, "PNG")
    return content.getvalue()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b[: len(b) // 2], "cannot be read"),
        (lambda b: b"", "not an image"),
        (lambda b: vast(), "limit of 120"),
    ],
)
def test_a_bad_image_is_named(tmp_path, spoil, message):
    file = write_images(tmp_path) / "light" / "7.png"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(FedloomError, match=rf"light/7\.png.*{message}"):
        run(JOB, train=tmp_path)


def test_split_folders_are_not_taken_for_clients_or_classes(tmp_path):
    for split in ("train", "test"):
        write_images(tmp_path / split)
    with pytest.raises(FedloomError, match="both training and held-out data"):
        run(JOB, train=tmp_path)


def test_pixels_on_another_scale_are_refused():
    images, labels = np.random.default_rng(0).integers(256, size=(20, 6, 6), dtype=np.uint8), np.arange(20) % 2
    with pytest.raises(FedloomError, match="Scale them alike"):
        run(JOB, train=(images, labels), test=(images / 255, labels))


def test_faint_sixteen_bit_images_keep_their_detail(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "scans" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(100, size=(8, 8), dtype=np.uint16) + number % 2 * 100).save(
            folder / f"{number}.png"
        )
    result = run(JOB | {"rounds": 20}, train=tmp_path / "scans")
    assert result.summary["test"]["accuracy"] == 1 and set(result.predict(tmp_path / "scans" / "1")) == {1}
