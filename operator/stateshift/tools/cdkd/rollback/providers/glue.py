"""Handlers for AWS Glue."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property
from stateshift.tools.cdkd.rollback.providers.handler import Call, ResourceHandler, delete_with, ignore_errors

_CATALOG_PARAMETERS: JsonObject = {"CatalogId": from_property("CatalogId")}

HANDLERS = {
    "Glue::Database": ResourceHandler(
        delete_with("glue.delete_database", **_CATALOG_PARAMETERS, Name=ID), is_stateful=True
    ),
    "Glue::Table": ResourceHandler(
        delete_with("glue.delete_table", **_CATALOG_PARAMETERS, DatabaseName=from_id(0), Name=from_id(1)),
        identifier=lambda table: f"{table.properties['CatalogId']}|{table.id}",
    ),
    "Glue::Connection": ResourceHandler(
        delete_with("glue.delete_connection", **_CATALOG_PARAMETERS, ConnectionName=ID),
        identifier=lambda connection: f"{connection.properties['CatalogId']}|{connection.id}",
    ),
    "Glue::Crawler": ResourceHandler(
        Call("glue.delete_crawler", Name=ID, retry_codes=["CrawlerRunningException"]).as_delete(
            before=[ignore_errors(Call("glue.stop_crawler", Name=ID))]
        ),
        name_property=("Name", ID),
    ),
    "Glue::Trigger": ResourceHandler(
        Call("glue.delete_trigger", Name=ID).as_delete(before=[ignore_errors(Call("glue.stop_trigger", Name=ID))]),
        name_property=("Name", ID),
    ),
    "Glue::Job": ResourceHandler(delete_with("glue.delete_job", JobName=ID), name_property=("Name", ID)),
    "Glue::Workflow": ResourceHandler(delete_with("glue.delete_workflow", Name=ID), identifier=None),
}
