import json
import re

from perdure.server import openapi, updates
from perdure.server.app import API


def test_the_document_names_each_route_event_and_schema_once_and_plainly():
    document = openapi.document(API)
    operations = [one for path in document["paths"].values() for one in path.values()]
    assert len({one["operationId"] for one in operations}) == len(API)
    assert all(one["summary"] for one in operations)
    schemas = document["components"]["schemas"]
    # Two types of one name would both be named after their modules.
    assert [name for name in schemas if "perdure" in name or not name.isidentifier()] == []
    used = re.findall(r'#/components/schemas/([^"]+)', json.dumps(document))
    assert {*used, "Update"} == set(schemas)
    assert len(schemas["Update"]["discriminator"]["mapping"]) == len(updates.KINDS)
