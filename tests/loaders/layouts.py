"""Writers that save one small labelled data set in every supported layout.

A writer returns the `DataPaths` arguments that open its layout, or None if --data is enough.
"""

import gzip
import io
import json
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image

WNIDS = [f"n{1000 + 7 * i:08}" for i in range(12)]
DEVKIT_ORDER = [5, 0, 11, 3, 8, 1, 10, 2, 7, 4, 9, 6]  # The class that has the id 1, 2, …


def _split(seed, count):
    """Return `count` random (pixels, label) pairs, in grey so that idx files can hold them too."""
    rng = np.random.default_rng(seed)
    grey = rng.integers(0, 256, (count, 32, 32, 1), np.uint8)
    return list(zip(grey.repeat(3, axis=3), (rng.permutation(count) % 12).tolist(), strict=True))


TRAIN, VAL = _split(0, 36), _split(1, 14)


def png(pixels):
    output = io.BytesIO()
    Image.fromarray(pixels).save(output, "PNG")
    return output.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def tar_of(members, mode="w"):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode=mode) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return output.getvalue()


def val_name(i):
    return f"ILSVRC2012_val_{i + 1:08}"


def class_tree(root, images, names=WNIDS, inner=""):
    """Write `images` into one folder for each class, optionally inside the subfolder `inner`."""
    for i, (pixels, label) in enumerate(images):
        write_file(root / names[label] / inner / f"a b{i}.JPEG", png(pixels))


def flat_val(root):
    for i, (pixels, _) in enumerate(VAL):
        write_file(root / f"{val_name(i)}.JPEG", png(pixels))


def val_lines(line):
    """Return the text of a label file, with `line(name, label)` for each validation image."""
    return "".join(line(val_name(i), label) + "\n" for i, (_, label) in enumerate(VAL))


def devkit():
    """Return the names and contents of the two files that matter in ImageNet's devkit."""
    dtype = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O"), ("num_children", "O")]
    rows = [(i, WNIDS[label], "crane", 0) for i, label in enumerate(DEVKIT_ORDER, 1)]
    meta = io.BytesIO()
    scipy.io.savemat(
        meta, {"synsets": np.array([*rows, (13, "n00000001", "entity", 12)], dtype)[:, None]}
    )
    truth = val_lines(lambda _, label: str(DEVKIT_ORDER.index(label) + 1))
    return [
        ("meta.mat", meta.getvalue()),
        ("ILSVRC2012_validation_ground_truth.txt", truth.encode()),
    ]


def folders(root, names=WNIDS):
    class_tree(root / "train", TRAIN, names)
    class_tree(root / "val", VAL, names)
    for clutter in (
        ".DS_Store",
        f"{names[0]}/._a.jpg",
        f"{names[0]}/Thumbs.db",
        "__MACOSX/a.jpg",
        ".ipynb_checkpoints/a.png",
    ):
        write_file(root / "train" / clutter, "not an image")


def numbered_folders(root):
    folders(root, [str(i) for i in range(12)])


def separate_folders(root):
    class_tree(root / "a", TRAIN)
    class_tree(root / "b", VAL)
    return {"data": None, "train_dir": str(root / "a"), "val_dir": str(root / "b")}


def official_tars(root):
    def inner(wnid):
        return tar_of(
            (f"{wnid}_{i}.JPEG", png(p))
            for i, (p, label) in enumerate(TRAIN)
            if WNIDS[label] == wnid
        )

    write_file(
        root / "ILSVRC2012_img_train.tar", tar_of((f"{w}.tar", inner(w)) for w in reversed(WNIDS))
    )
    val = [(f"{val_name(i)}.JPEG", png(pixels)) for i, (pixels, _) in enumerate(VAL)]
    write_file(root / "ILSVRC2012_img_val.tar", tar_of(reversed(val)))
    members = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in devkit()]
    write_file(root / "ILSVRC2012_devkit_t12.tar.gz", tar_of(members, "w:gz"))


def unpacked_devkit(root):
    class_tree(root / "train", TRAIN)
    flat_val(root / "val")
    for name, content in devkit():
        write_file(root / "kit" / name, content)
    return {"val_labels": str(root / "kit" / name)}


def kaggle(root):
    inner = root / "ILSVRC/Data/CLS-LOC"
    class_tree(inner / "train", TRAIN)
    flat_val(inner / "val")
    flat_val(inner / "test")
    lines = val_lines(lambda name, label: f"{name},{WNIDS[label]} 4 9 80 60 {WNIDS[0]} 1 2 3 4 ")
    write_file(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + lines)


def tensorflow_list(root):
    class_tree(root / "train", TRAIN)
    flat_val(root / "val")
    write_file(
        root / "imagenet_2012_validation_synset_labels.txt",
        val_lines(lambda _, label: WNIDS[label]),
    )


def caffe_val_list(root):
    class_tree(root / "train", TRAIN)
    flat_val(root / "val")
    write_file(root / "val.txt", val_lines(lambda name, label: f"{name}.JPEG {label}"))


def caffe(root):
    caffe_val_list(root)
    write_file(
        root / "train.txt",
        "".join(f"{WNIDS[label]}/a b{i}.JPEG {label}\n" for i, (_, label) in enumerate(TRAIN)),
    )


def tiny_imagenet(root):
    root /= "tiny-imagenet-200"
    class_tree(root / "train", TRAIN, inner="images")
    flat_val(root / "val/images")
    flat_val(root / "test/images")
    write_file(
        root / "val/val_annotations.txt",
        val_lines(lambda name, label: f"{name}.JPEG\t{WNIDS[label]}\t0\t5\t40\t60"),
    )


def webdataset(root):
    info = {}
    for split, images, count in (("train", TRAIN, 3), ("validation", VAL, 2)):
        names = [f"imagenet1k-{split}-{n:04}.tar" for n in range(count)]
        info[split] = {"num_samples": len(images), "filenames": names}
        for n, name in enumerate(names):
            samples = [
                [
                    (f"../k{i}.cls", b"%d" % label),
                    (f"../k{i}.png", png(pixels)),
                    (f"../k{i}.json", b"{}"),
                ]
                for i, (pixels, label) in list(enumerate(images))[n::count]
            ]
            write_file(root / name, tar_of(member for sample in samples for member in sample))
    write_file(root / "_info.json", json.dumps({"splits": info}))


def parquet(root):
    (root / "data").mkdir(parents=True)
    features = json.dumps({"info": {"features": {"label": {"names": WNIDS}}}})
    unlabelled = [(VAL[0][0], -1)]
    parts = {"train-00000-of-00002": TRAIN[:20], "train-00001-of-00002": unlabelled + TRAIN[20:]}
    for name, images in (
        parts | {"validation-00000-of-00001": VAL, "test-00000-of-00001": unlabelled}
    ).items():
        columns = {
            "image": [{"bytes": png(p), "path": None} for p, _ in images],
            "label": [n for _, n in images],
        }
        table = pa.table(columns, metadata={"huggingface": features})
        pq.write_table(table, root / "data" / f"{name}.parquet", row_group_size=6)


def planes(images):
    """Return each image as one row of channel-first pixels, as CIFAR stores it."""
    return np.stack([pixels.transpose(2, 0, 1).ravel() for pixels, _ in images])


def _cifar_python(root, files, key, meta):
    for name, images in files.items():
        table = {
            "data": planes(images),
            key: [label for _, label in images],
            "coarse_labels": [0] * len(images),
        }
        write_file(root / name, pickle.dumps(table, protocol=2))
    write_file(root / meta[0], pickle.dumps({meta[1]: WNIDS}, protocol=2))


def _cifar_binary(root, files, coarse, meta):
    for name, images in files.items():
        rows = zip(images, planes(images), strict=True)
        write_file(
            root / f"{name}.bin",
            b"".join(coarse + bytes([label]) + row.tobytes() for (_, label), row in rows),
        )
    write_file(root / meta, "\n".join(WNIDS) + "\n\n")


BATCHES = {f"data_batch_{n + 1}": TRAIN[n::5] for n in range(5)} | {"test_batch": VAL}


def cifar10(root):
    _cifar_python(root / "cifar-10-batches-py", BATCHES, "labels", ("batches.meta", "label_names"))


def cifar100(root):
    _cifar_python(root, {"train": TRAIN, "test": VAL}, "fine_labels", ("meta", "fine_label_names"))


def cifar10_binary(root):
    _cifar_binary(root, BATCHES, b"", "batches.meta.txt")


def cifar100_binary(root):
    _cifar_binary(
        root / "cifar-100-binary", {"train": TRAIN, "test": VAL}, b"\3", "fine_label_names.txt"
    )


def idx(root):
    for split, images in (("train", TRAIN), ("t10k", VAL)):
        pixels = b"".join(image[..., 0].tobytes() for image, _ in images)
        write_file(
            root / f"MNIST/raw/{split}-images-idx3-ubyte.gz",
            gzip.compress(struct.pack(">4I", 2051, len(images), 32, 32) + pixels),
        )
        write_file(
            root / f"MNIST/raw/{split}-labels-idx1-ubyte",
            struct.pack(">2I", 2049, len(images)) + bytes(n for _, n in images),
        )


def manifest(root):
    lines = ["\ufeffFile Name,Split,Class"]
    for split, images in (("train", TRAIN), ("Validation", VAL)):
        for i, (pixels, label) in enumerate(images):
            write_file(root / "img" / f"{split},{i}.Png", png(pixels))
            lines.append(f'"img/{split},{i}{".Png" * (i % 2)}",{split},{WNIDS[label]}')
    write_file(root / "set.csv", "\r\n".join(lines))
    return {"data": str(root / "set.csv")}


WRITERS = [
    *(
        folders,
        numbered_folders,
        separate_folders,
        official_tars,
        unpacked_devkit,
        kaggle,
        tensorflow_list,
    ),
    *(caffe_val_list, caffe, tiny_imagenet, webdataset, parquet, cifar10, cifar100, cifar10_binary),
    *(cifar100_binary, idx, manifest),
]
WITHOUT_NAMES = (numbered_folders, webdataset, idx)


def write(writer, root):
    """Write a layout into `root`, and return the `DataPaths` arguments that open it."""
    return {"data": str(root)} | (writer(root) or {})
