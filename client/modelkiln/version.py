"""The project's version. Cache keys hold it, so it must rise with any change to what a request is built into."""

VERSION = "0.2.0"
