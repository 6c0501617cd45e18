"""Importers: each is a function from a `job.Job` to records. `run.import_records` does the rest."""

# A format's name, and its "module:function" in this package, which is imported only when it is used.
FORMATS = {
    "folder": "folders:read_class_folders",
    "coco": "coco:read_coco",
    "geojson": "geojson:read_geojson",
}
