"""Runs the scripts of `run_code`.

`sandbox` runs a script in a child process, which can do nothing but compute and call the functions that it is
given. Those are in `calls`, which sends each call through the pipeline and remembers what came of it.
`values` turns what a script gives back into JSON.
"""
