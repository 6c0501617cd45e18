"""Importers: each is a function from a `job.Job` to records. `run.import_records` does the rest."""

# A format's name, and its "module:function" in this package, which is imported only when it is used.
FORMATS = {
    "folder": "folders:read_class_folders",
    "coco": "coco:read_coco",
    "yolo": "rows:read_yolo",
    "dota": "rows:read_dota",
    "voc": "voc:read_voc",
    "rsvg": "voc:read_rsvg",
    "geojson": "geojson:read_geojson",
    "masks": "masks:read_masks",
    "change": "masks:read_change_pairs",
    "bigearthnet": "bigearthnet:read_bigearthnet",
    "captions": "benchmarks:read_captions",
    "rsvqa": "benchmarks:read_rsvqa",
    "vrsbench": "benchmarks:read_vrsbench",
    "sarlang": "benchmarks:read_sarlang",
    "earthmind": "benchmarks:read_earthmind",
    "llava": "chats:read_chats",
    "messages": "chats:read_chats",
}
ONE_FILE_A_SPLIT = ("coco", "geojson", "vrsbench", "sarlang", "earthmind", "llava", "messages")
