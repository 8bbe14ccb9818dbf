"""The HTTP server. These names are for authors of dialects."""

from infercore.server.bodies import Body, Wanted
from infercore.server.errors import ErrorFormat, HttpError
from infercore.server.replies import Reply
from infercore.server.routes import Operation, Service

__all__ = ["Body", "ErrorFormat", "HttpError", "Operation", "Reply", "Service", "Wanted"]
