"""The web app. Its pages only read: their scripts make every change through the API."""

from perdure.server.pages import assets, chat, entrance, inspector, personal, workspace
from perdure.server.pages.entrance import refusal_page as refusal_page

_GROUPS = (assets, entrance, chat, inspector, personal, workspace)
PAGES = [route for group in _GROUPS for route in group.route.all]
