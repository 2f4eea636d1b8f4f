import pytest

from tests.corpus.inputs import (
    create_files,
    list_metadata,
    list_sources,
    list_spans,
    write_file,
)
from zsvc import ZsvcError, load_references

PANDA_SPANS = "\"[['0:00:01.000', '0:00:03.500'], ['0:00:06.000', '0:00:09.000']]\""
SPAN_LISTS = {
    "panda.csv": f'videoID,url,timestamp,caption\na,a.mp4,{PANDA_SPANS},"[\'First.\', ""It\'s last.""]"\n',
    "youtube.csv": "videoID,url,timestamp,caption\n"
    f'a,https://www.youtube.com/watch?v=a,{PANDA_SPANS},"[\'First.\', ""It\'s last.""]"\n',
    "clips.json": [{"id": "a", "path": "a.mp4", "clips": [[1, 3.5], [6, 9]], "captions": ["First.", "It's last."]}],
    "numpy.tsv": "id\tpath\tclips\ttext\na\ta.mp4\t[[1.  3.5] [6.  9. ]]\t['First.' \"It's last.\"]\n",
    "activitynet.json": {
        "a": {"duration": 10, "timestamps": [[1, 3.5], [6, 9]], "sentences": ["First.", " It's last."]}
    },
    "youcook2.json": {
        "database": {
            "a": {
                "duration": 10,
                "subset": "validation",
                "annotations": [
                    {"segment": [1, 3.5], "id": 0, "sentence": "First."},
                    {"segment": [6, 9], "id": 1, "sentence": "It's last."},
                ],
            }
        }
    },
    "objects.json": [
        {
            "video_id": "a",
            "segments": [{"start": 1, "end": 3.5, "text": "First."}, {"start": 6, "duration": 3, "text": "It's last."}],
        }
    ],
    "rows.csv": "video_id,path,start,end,caption\na,a.mp4,1,3.5,First.\na,a.mp4,6,9,It's last.\n",
    "names.csv": "video_id,start,end,caption\na,1,3.5,First.\na,6,9,It's last.\n",
}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start,stop", "1,3"),
        ("start,duration", "1,2"),
        ("offset,duration", "1,2"),
        ("onset,offset", "1,3"),
        ("start_ms,end_ms", "1000,3000"),
        ("Start (ms),Length (ms)", "1000,2000"),
        ("begin,finish,duration", "0:01,0:03,10"),
        ("from,to", "1s,PT3S"),
        ("clipStartTime,clipEndTime", "1,3"),
        ("timestamp_start,timestamp_stop", "00:00:01.00,00:00:03.00"),
        ("start_frame,end_frame,fps", "25,75,25"),
        ("start_frame,stop_frame,start_timestamp,stop_timestamp", "9,99,1,3"),
        ("time_range", "0:01-0:03"),
        ("timestamp", '"[1, 3]"'),
    ],
)
def test_every_way_to_write_a_span(tmp_path, header, cells):
    manifest = write_file(tmp_path / "m.csv", f"path,{header}\na.mp4,{cells}\n")
    assert list_spans(manifest) == [("a.mp4#t=1,3", "a.mp4", 1, 3, None)]


@pytest.mark.parametrize("name", SPAN_LISTS)
def test_each_span_of_a_list_is_an_item_with_its_own_reference(tmp_path, name):
    url = write_file(create_files(tmp_path, "a.mp4") / name, SPAN_LISTS[name])
    assert list_spans(url) == [("a#t=1,3.5", "a.mp4", 1, 3.5, ["First."]), ("a#t=6,9", "a.mp4", 6, 9, ["It's last."])]
    assert dict(load_references(url).items()) == {"a#t=1,3.5": ["First."], "a#t=6,9": ["It's last."]}


def test_per_span_columns_are_split_and_unequal_lists_are_an_error_row(tmp_path):
    text = f'path,timestamp,matching_score,title\na.mp4,{PANDA_SPANS},"[0.25, 0.5]",Counter\n'
    assert list_metadata(write_file(tmp_path / "m.csv", text)) == [
        {"matching_score": 0.25, "title": "Counter"},
        {"matching_score": 0.5, "title": "Counter"},
    ]
    records = [
        {"path": "a.mp4", "clips": [[1, 2], [3, 4]], "caption": ["1", "2", "3"]},
        {"path": "b.mp4", "clips": [[1, 2], [4, 4]], "caption": "for both"},
    ]
    unequal, valid, empty = list_sources(write_file(tmp_path / "m.json", records))
    assert "2 spans but 3 captions" in unequal["error"]
    assert valid["error"] is None
    assert "runs from 4" in empty["error"]


def test_activitynet_files_may_lack_the_prefix(tmp_path):
    write_file(tmp_path / "captions/val_1.json", {"v_abc": {"timestamps": [[1, 2]], "sentences": ["A"]}})
    assert list_spans(create_files(tmp_path, "videos/abc.mp4"), split="val") == [
        ("v_abc#t=1,2", "abc.mp4", 1, 2, ["A"])
    ]


@pytest.mark.parametrize(
    ("text", "message", "settings", "span"),
    [
        ("path,highlight_start_ms\na.mp4,1000", "start_column", {"start_column": "highlight_start_ms"}, (1, None)),
        ("path,start,best_end\na.mp4,1,3", "end_column", {"end_column": "best_end"}, (1, 3)),
        ("path,start_ms,duration\na.mp4,1000,2", "unit of the column", {"use_times": False}, (None, None)),
        ("path,timestamp\na.mp4,0:05", "use_times=false", {"use_times": False}, (None, None)),
        ("path,start_frame,end_frame\na.mp4,25,75", "frame numbers", {"use_times": False}, (None, None)),
        ("path,url,start,end\na.mp4,https://youtu.be/abc,1,3", "use_times=true", {"use_times": True}, (1, 3)),
    ],
)
def test_an_unclear_time_column_is_refused_with_the_setting(tmp_path, text, message, settings, span):
    manifest = write_file(tmp_path / "m.csv", text)
    with pytest.raises(ZsvcError, match=message):
        list_sources(manifest)
    assert list_spans(manifest, **settings)[0][2:4] == span


@pytest.mark.parametrize(
    "text",
    [
        "path,duration,timestamp,start_date,source_start_s\na.mp4,10,1700000000,2024-01-01,5",
        "path,from,to,time\na.mp4,Paris,Rome,2024-01-01 10:00",
        "path,time_start,time_end\nabcdefghijk_000010_000020.mp4,10,20",
    ],
)
def test_other_times_are_metadata(tmp_path, text):
    manifest = write_file(tmp_path / "m.csv", text)
    assert list_spans(manifest)[0][2:4] == (None, None)
    assert ["path", *list_metadata(manifest)[0]] == text.split("\n")[0].split(",")
