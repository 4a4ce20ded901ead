"""Gives schemathesis a live session to use, and keeps it out of the streams that never end."""

import os

import schemathesis


@schemathesis.hook
def before_call(context: schemathesis.HookContext, case: schemathesis.Case, kwargs: object) -> None:
    if case.query:
        case.query.pop("watch", None)
    if case.method.upper() == "DELETE" and case.path == "/v1/sessions/{id}":
        return
    for parameters in (case.path_parameters or {}, case.query or {}):
        for name in ("id", "session"):
            if len(str(parameters.get(name))) == len(os.environ["SESSION"]):
                parameters[name] = os.environ["SESSION"]
