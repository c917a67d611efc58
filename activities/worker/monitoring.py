"""Reviews the alerts, tells the webhook of them, and samples the figures that the console charts."""

import asyncio
from datetime import timedelta
from functools import partial

import httpx

from activities.worker.repeating import repeat
from hawser.core.base.errors import HawserError
from hawser.core.operator.alerts import Notifications
from hawser.settings import ShoreSettings
from hawser.store.db.database import Database
from hawser.store.operator import alerting, fleet

_WEBHOOK_TIMEOUT_SECONDS = 10


class Monitor:
    """The loops of one worker that watch the fleet."""

    def __init__(self, database: Database, settings: ShoreSettings) -> None:
        self._database, self._settings = database, settings

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat("review the alerts", self._review, alerting.REVIEW_SECONDS))
            tasks.create_task(repeat("take samples", self._sample, self._settings.sample_seconds))
            if url := self._settings.webhook_url:
                async with httpx.AsyncClient() as client:
                    await repeat("tell the webhook", partial(self._call_webhook, client, url.get_secret_value()), 1)

    async def _review(self) -> None:
        async with self._database.transaction() as session:
            await alerting.review(session, timedelta(seconds=self._settings.silent_after_seconds))

    async def _sample(self) -> None:
        async with self._database.transaction() as session:
            await fleet.record_samples(session, timedelta(seconds=self._settings.sample_seconds * 0.9))

    async def _call_webhook(self, client: httpx.AsyncClient, url: str) -> None:
        async with self._database.session() as session:
            due = await alerting.claim_notifications(
                session, timedelta(seconds=10 * self._settings.backoff_max_seconds)
            )
        if not due:
            return
        body = Notifications(text="\n".join(f"[{alert.event}] {alert}" for alert in due), alerts=due)
        try:
            async with asyncio.timeout(_WEBHOOK_TIMEOUT_SECONDS):
                response = await client.post(url, json=body.model_dump(mode="json"), timeout=None)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            # The address is a secret, and the error's text can hold it.
            raise HawserError(f"it does not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise HawserError(f"it answered HTTP {response.status_code}")
        async with self._database.session() as session:
            for alert in due:
                await alerting.confirm_notification(
                    session, alert, timedelta(seconds=self._settings.alert_repeat_seconds)
                )
