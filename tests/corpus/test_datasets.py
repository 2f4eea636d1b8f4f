import bz2
import json
import zipfile

import pytest

from tests.corpus.inputs import (
    create_files,
    list_ids,
    list_metadata,
    list_spans,
    write_file,
)
from zsvc import ZsvcError, load_references, load_settings
from zsvc.corpus import References, load_caption_text, open_corpus
from zsvc.store import files


def make_coco_json(year, split, *numbers):
    prefix = f"COCO_{split}2014_" if year == 2014 else ""
    images = [{"id": number, "file_name": f"{prefix}{number:012d}.jpg"} for number in numbers]
    return json.dumps({"images": images, "annotations": [{"image_id": n, "caption": f"image {n}"} for n in numbers]})


@pytest.fixture
def msvd(tmp_path):
    create_files(tmp_path, "videos/-abcdefgh_j_1_5.avi", "videos/ABCDEFGHIJK_0_9.avi", "annotations/.keep")
    mapping = "-abcdefgh_j_1_5 vid1\r\n-abcdefgh_j_7_9 vid2\r\nABCDEFGHIJK_0_9 vid3"
    (tmp_path / "annotations/youtube_mapping.txt").write_text(mapping)
    (tmp_path / "annotations/sents_train_lc_nopunc.txt").write_text("vid1\ta cat\nvid1\ta pet\nvid2\ta dog\n")
    (tmp_path / "annotations/sents_test_lc_nopunc.txt.bz2").write_bytes(bz2.compress(b"vid3\train\n"))
    (tmp_path / "annotations/train_list.txt").write_text("-abcdefgh_j_1_5\n-abcdefgh_j_7_9")
    return tmp_path


def test_every_way_to_name_a_split_finds_the_same_items(msvd):
    for url, settings in [
        ("", {"split": "train"}),
        ("videos", {"split": "Training"}),
        ("videos/*.avi", {"annotations": msvd / "annotations", "split": "train"}),
        ("annotations/train_list.txt", {}),
        ("annotations/sents_train_lc_nopunc.txt", {"media_folder": msvd / "videos"}),
    ]:
        corpus = open_corpus(msvd / url, load_settings(**settings))
        assert [id for batch in corpus.batches() for id in batch["id"].to_pylist()] == ["-abcdefgh_j_1_5"]
        assert corpus.get_notes() == ["Expected 2 items and found 1. Missing: -abcdefgh_j_7_9."]
        assert (
            corpus.load_references().get("-abcdefgh_j_1_5")
            == corpus.load_references().get("vid1.avi")
            == ["a cat", "a pet"]
        )


def test_mistakes_name_their_cause(msvd):
    with pytest.raises(ZsvcError, match=r"no split 'tset'\. It has test, train\."):
        list_ids(msvd, split="tset")
    with pytest.raises(ZsvcError, match=r"Expected 1 item .* found 0"):
        list_ids(create_files(msvd / "other", "x.mp4"), split="test")
    with pytest.raises(ZsvcError, match=r"Duplicate ids .*copy/ABCDEFGHIJK_0_9\.mp4 and .*videos/"):
        list_ids(create_files(msvd, "copy/ABCDEFGHIJK_0_9.mp4"), split="test")
    with pytest.raises(ZsvcError, match="no annotation file"):
        list_ids(create_files(msvd / "far/away", "x.mp4"), split="test")


def test_a_dataset_in_a_bucket(msvd, bucket):
    for path in filter(lambda path: path.is_file(), msvd.rglob("*")):
        files.write_bytes(f"{bucket}/msvd/{path.relative_to(msvd)}", path.read_bytes())
    for url in ("msvd", "msvd/videos", "msvd/annotations/sents_test_lc_nopunc.txt.bz2"):
        assert list_ids(f"{bucket}/{url}", split="test") == ["ABCDEFGHIJK_0_9"]


def test_a_bank_learns_which_captions_have_one_source_video(msvd):
    assert load_caption_text(msvd, "train") == [(text, "-abcdefgh_j") for text in ("a cat", "a pet", "a dog")]
    videos = [{"video_id": f"video{n}", "url": f"https://www.youtube.com/watch?v={'AAB'[n]}"} for n in range(3)]
    sentences = [{"video_id": f"video{n}", "caption": "x"} for n in range(3)]
    (msvd / "info.json").write_text(json.dumps({"videos": videos, "sentences": sentences}))
    assert [load_references(msvd / "info.json").source_video(f"video{n}.mp4") for n in range(3)] == ["A", "A", "B"]


def test_msvd_in_its_older_formats(tmp_path):
    (tmp_path / "AllVideoDescriptions.txt").write_text("# about\n#\n\n-abcdefgh_j_1_5 a cat, asleep\n")
    (tmp_path / "video_corpus.csv").write_text(
        "VideoID,Start,End,WorkerID,Source,AnnotationTime,Language,Description\n"
        '-abcdefgh_j,1,5,7,clean,30,English,"a cat, asleep"\n-abcdefgh_j,1,5,8,clean,30,German,eine Katze\n'
    )
    for name in ("AllVideoDescriptions.txt", "video_corpus.csv"):
        assert dict(load_references(tmp_path / name).items()) == {"-abcdefgh_j_1_5": ["a cat, asleep"]}


def test_coco_from_its_zip_with_karpathys_lists(tmp_path):
    create_files(tmp_path, *(f"images/{number:012d}.jpg" for number in range(1, 5)))
    with zipfile.ZipFile(tmp_path / "annotations_trainval2014.zip", "w") as archive:
        archive.writestr("annotations/captions_train2014.json", make_coco_json(2014, "train", 1))
        archive.writestr("annotations/captions_val2014.json", make_coco_json(2014, "val", 2, 3, 4))
        archive.writestr("annotations/instances_val2014.json", "not read")
    (tmp_path / "karpathy_val_images.txt").write_text("val2014/COCO_val2014_000000000002.jpg 2\n")
    (tmp_path / "karpathy_test_images.txt").write_text("val2014/COCO_val2014_000000000003.jpg 3")
    splits = {"karpathy_train": [1, 4], "karpathy-val": [2], "test": [3], "val": [2, 3, 4], "train2014": [1]}
    for split, numbers in splits.items():
        assert [int(id[-16:-4]) for id in list_ids(tmp_path, split=split)] == numbers
    assert len(list_ids(tmp_path / "annotations_trainval2014.zip", split="val")) == 3
    (tmp_path / "captions_val2017.json").write_text(make_coco_json(2017, "val", 2))
    assert len(load_references(tmp_path)) == 4
    with pytest.raises(ZsvcError, match="Choose val2014 or val2017"):
        list_ids(tmp_path, split="val")


def test_karpathys_json_trains_on_restval(tmp_path):
    images = [
        {"filename": f"COCO_val2014_{n:012d}.jpg", "cocoid": n, "split": split, "sentences": [{"raw": split}]}
        for n, split in enumerate(["train", "restval", "val", "test"], 1)
    ]
    (tmp_path / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))
    assert list(load_references(tmp_path, "train").values()) == [["train"], ["restval"]]
    assert load_references(tmp_path, "karpathy_test").get("4") == ["test"]


def test_flickr8k_as_kaggle_has_it(tmp_path):
    (create_files(tmp_path, "Images/1_a.jpg") / "captions.txt").write_text(
        'image,caption\n1_a.jpg,A dog\n1_a.jpg,"Oh, a dog"'
    )
    assert open_corpus(tmp_path / "captions.txt", load_settings()).load_references().get("1_a") == [
        "A dog",
        "Oh, a dog",
    ]


@pytest.mark.parametrize(
    ("name", "settings", "expected", "file_count"),
    [
        ("msvd", {"split": "train"}, 1200, 59),
        ("msvd", {"split": "val"}, 100, 6),
        ("msrvtt", {"config": "jobs/msrvtt.yaml"}, 2990, 4),
        ("msrvtt", {"split": "1k-A"}, 1000, 2),
        ("coco", {"split": "val2017"}, 5000, 179),
        ("flickr8k", {"split": "dev"}, 1000, 1000),
    ],
)
def test_published_files_give_the_published_splits(shared, request, monkeypatch, name, settings, expected, file_count):
    monkeypatch.chdir(request.config.rootpath)
    corpus = open_corpus(shared / "data" / name, load_settings(**settings))
    names = [id for batch in corpus.batches() for id in batch["id"].to_pylist()]
    assert (corpus.expected, len(names)) == (expected, file_count)
    if name == "flickr8k":
        assert {len(corpus.load_references().get(id)) for id in names} == {5}
    else:
        derived = {}
        for path in (shared / "data" / name).glob("references*.json"):
            derived |= load_references(path).listed
        assert all(sorted(corpus.load_references().get(id)) == sorted(References(derived).get(id)) for id in names)


@pytest.mark.parametrize(("name", "items"), [("msvd", 670), ("coco", 5000)])
def test_the_ready_configurations_name_the_test_splits(shared, request, name, items):
    settings = load_settings(config=request.config.rootpath / f"jobs/{name}.yaml")
    assert len(load_references(shared / "data" / name, settings.split).listed) == items


def make_hub_msrvtt_row(number, caption):
    row = {"video_id": f"video{number}", "video": f"video{number}.mp4", "caption": caption, "source": "MSR-VTT"}
    url = f"https://www.youtube.com/watch?v=source{number:05d}"
    return row | {"category": 9, "url": url, "start time": 137.7, "end time": 147.7, "id": number}


@pytest.mark.parametrize("is_zipped", [False, True])
def test_the_hub_copy_of_msrvtt_has_whole_clips_named_by_video_id(tmp_path, is_zipped):
    test_file = write_file(tmp_path / "msrvtt_test_1k.json", [make_hub_msrvtt_row(1, "a cat")])
    write_file(tmp_path / "msrvtt_train_7k.json", [make_hub_msrvtt_row(2, ["a dog", "a pet"])])
    if is_zipped:
        with zipfile.ZipFile(tmp_path / "MSRVTT_Videos.zip", "w") as archive:
            archive.writestr("video/video1.mp4", "1")
            archive.writestr("video/video2.mp4", "2")
    else:
        create_files(tmp_path, "video/video1.mp4", "video/video2.mp4")
    expected = [("video1", None, None, ["a cat"]), ("video2", None, None, ["a dog", "a pet"])]
    for url, settings, count in [(test_file, {}, 1), (tmp_path, {"split": "test"}, 1), (tmp_path, {}, 2)]:
        assert [(id, *rest) for id, _, *rest in list_spans(url, **settings)] == expected[:count]
    assert list_metadata(test_file)[0]["start time"] == 137.7
    assert list_spans(test_file, use_times=True)[0][2:4] == (137.7, 147.7)
    assert load_references(test_file).source_video("video1.mp4") == "source00001"


def test_the_hub_copy_of_msvd(tmp_path):
    name = "-abcdefgh_j_1_5"
    create_files(tmp_path, f"YouTubeClips/{name}.avi")
    row = {"video_id": name, "video": f"{name}.avi", "caption": ["a cat", "a pet"], "source": "MSVD"}
    expected = [(name, f"{name}.avi", None, None, ["a cat", "a pet"])]
    assert list_spans(write_file(tmp_path / "msvd_test.json", [row])) == list_spans(tmp_path, split="test") == expected


def test_webvid_and_vatex_have_their_own_caption_columns(tmp_path):
    text = "videoid,contentUrl,duration,page_dir,name\n21,https://h.example/21/stock-dog.mp4,PT00H00M11S,0001,A dog\n"
    assert list_spans(write_file(tmp_path / "webvid.csv", text)) == [("21", "stock-dog.mp4", None, None, ["A dog"])]
    assert load_references(tmp_path / "webvid.csv").get("0001/21.mp4") == ["A dog"]
    name = "abcdefghijk_000010_000020"
    create_files(tmp_path, f"videos/{name}.mp4")
    write_file(tmp_path / "vatex_validation_v1.0.json", [{"videoID": name, "enCap": ["A", "B"], "chCap": ["狗"]}])
    assert list_spans(tmp_path, split="val") == [(name, f"{name}.mp4", None, None, ["A", "B"])]
    assert list_metadata(tmp_path, split="val") == [{"chCap": ["狗"]}]


def test_annotations_may_name_directories_of_frames(tmp_path):
    create_files(tmp_path, "frames/clip1/1.jpg", "frames/clip1/2.jpg")
    assert list_spans(write_file(tmp_path / "r.json", {"clip1": "A"})) == [("clip1", "clip1", None, None, ["A"])]
