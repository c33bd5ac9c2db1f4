"""The release. The build reads it from here, which spares each process a search of its metadata."""

VERSION = "0.2.0"
