"""Connects to Temporal, and creates and checks Hawser's namespace there."""

import asyncio
from contextlib import suppress

from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from hawser.core.base.errors import HawserError
from hawser.core.base.findings import Finding
from hawser.settings import ShoreSettings
from workflows.signatures import NODE, RULE, STATE

_RETENTION_SECONDS = 30 * 86400


async def connect(settings: ShoreSettings) -> Client:
    try:
        return await Client.connect(settings.temporal_address, namespace=settings.temporal_namespace)
    except RuntimeError:
        raise HawserError(f"Temporal at {settings.temporal_address} does not answer.") from None


async def ensure_namespace(settings: ShoreSettings) -> None:
    """Creates the namespace and its search attributes, unless they exist already."""
    client = await connect(settings)
    namespace = settings.temporal_namespace
    retention = Duration(seconds=_RETENTION_SECONDS)
    try:
        await client.workflow_service.register_namespace(
            RegisterNamespaceRequest(namespace=namespace, workflow_execution_retention_period=retention)
        )
    except RPCError as error:
        # Hawser may lack the permission because Temporal's administrator creates the namespace: see infra/temporal.
        if error.status not in (RPCStatusCode.ALREADY_EXISTS, RPCStatusCode.PERMISSION_DENIED):
            raise HawserError(f"Temporal refused the namespace {namespace}: {error.message}") from None
    # Temporal's caches take some seconds to learn of a new namespace.
    for _ in range(60):
        with suppress(RPCError):
            return await _add_search_attributes(client, namespace)
        await asyncio.sleep(0.5)
    raise HawserError(f"Temporal did not take Hawser's search attributes in the namespace {namespace}. See its log.")


async def _missing_attributes(client: Client, namespace: str) -> dict[str, IndexedValueType.ValueType]:
    present = await client.operator_service.list_search_attributes(ListSearchAttributesRequest(namespace=namespace))
    return {
        key.name: IndexedValueType.ValueType(key.indexed_value_type)
        for key in (NODE, RULE, STATE)
        if key.name not in present.custom_attributes
    }


async def _add_search_attributes(client: Client, namespace: str) -> None:
    if missing := await _missing_attributes(client, namespace):
        request = AddSearchAttributesRequest(namespace=namespace, search_attributes=missing)
        await client.operator_service.add_search_attributes(request)


async def check_temporal(settings: ShoreSettings) -> list[Finding]:
    """Checks for `hawser doctor` that the namespace and its search attributes exist."""
    client = await connect(settings)
    namespace = settings.temporal_namespace
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=namespace))
    except RPCError:
        return [Finding("temporal", "error", f"Temporal has no namespace {namespace}.", "Run `hawser shore init`.")]
    if await _missing_attributes(client, namespace):
        return [Finding("temporal", "error", "Temporal lacks Hawser's search attributes.", "Run `hawser shore init`.")]
    return [Finding("temporal", "ok", f"Temporal has the namespace {namespace}.")]
