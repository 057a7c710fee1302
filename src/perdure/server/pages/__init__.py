"""The web app: pages rendered on the server, and the files that they load."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from perdure.server.problems import Refused
from perdure.server.routing import Route
from perdure.server.site import Site

PAGES: list[Route] = []


def refusal_page(site: Site, request: Request, refused: Refused) -> Response:
    return PlainTextResponse(refused.problem.message, refused.status, refused.headers)
