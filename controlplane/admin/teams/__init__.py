"""What an admin who is no owner may see and write.

`allowed` lists the kinds and fields that an editor may write, so whatever is added to the config is an
owner's until it is listed. `edits` holds each write to that list, and has `origins` and `wider_rules` check
what a backend's new settings would do. `views` cuts replies down to a scope.
"""
