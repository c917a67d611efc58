-- name: add_signals
INSERT INTO workflow_outbox (kind, signal, subject) SELECT $1, $2, unnest($3::text[]);

-- name: add_conflict_signals
INSERT INTO workflow_outbox (kind, signal, subject)
SELECT CASE WHEN in_set THEN 'conflict_set' ELSE 'conflict' END AS kind, $1,
  CASE WHEN in_set THEN node || '/' || rule ELSE id::text END AS subject
FROM conflicts WHERE id = ANY($2) GROUP BY kind, subject ORDER BY min(id);

-- name: due_signals
-- A signal that is due takes along the same workflow's later ones. Workflows that stand for many rows go first.
SELECT kind, subject, array_agg(id) AS ids, array_agg(DISTINCT signal) AS signals FROM workflow_outbox GROUP BY kind, subject
HAVING bool_or(not_before <= now() OR not_before > now() + interval '1 minute')
ORDER BY kind <> 'publication', kind <> 'snapshot', kind <> 'conflict_set', min(id) LIMIT $1;

-- name: drop_signals
DELETE FROM workflow_outbox WHERE id = ANY($1);

-- name: delay_signals
UPDATE workflow_outbox SET not_before = now() + interval '5 seconds' WHERE id = ANY($1);

-- name: unfinished_workflows
SELECT 'publication' AS kind, id::text AS subject FROM publications WHERE NOT finished
UNION ALL SELECT 'conflict', id::text FROM conflicts WHERE closed_at IS NULL AND NOT in_set
UNION ALL SELECT 'conflict_set', node || '/' || rule FROM conflicts WHERE in_set AND (due OR closed_at IS NULL) GROUP BY 2
UNION ALL SELECT 'delivery', node FROM deliveries WHERE followed
UNION ALL SELECT 'snapshot', id::text FROM snapshots WHERE finished_at IS NULL AND followed
EXCEPT SELECT kind, subject FROM workflow_outbox;

-- name: audit
INSERT INTO audit_drafts (actor, action, node, rule, subject, detail) VALUES ($1, $2, $3, $4, $5, $6);

-- name: audit_entries
SELECT * FROM audit
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::text IS NULL OR actor = $3)
  AND ($4::text IS NULL OR starts_with(action, $4)) AND ($5::bigint IS NULL OR id < $5) AND ($6::bigint IS NULL OR id > $6)
ORDER BY CASE WHEN $6 IS NOT NULL THEN id END, id DESC LIMIT $7;

-- name: may_alter_audit
SELECT has_table_privilege('audit', 'INSERT, UPDATE, DELETE, TRUNCATE');

-- name: raise_alert
INSERT INTO alerts (kind, node, rule, message) VALUES ($1, $2, $3, $4)
ON CONFLICT (kind, node, rule) WHERE cleared_at IS NULL DO UPDATE SET message = excluded.message;

-- name: clear_alert
UPDATE alerts SET cleared_at = now(), tell_at = now()
WHERE kind = $1 AND (node = $2 OR node IS NULL AND $2 IS NULL) AND rule IS NOT DISTINCT FROM $3 AND cleared_at IS NULL;

-- name: alerts
SELECT *, cleared_at IS NULL AS active FROM alerts
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::text IS NULL OR kind = $3)
  AND ($4::boolean IS NULL OR (cleared_at IS NULL) = $4) AND ($5::bigint IS NULL OR id < $5)
ORDER BY id DESC LIMIT $6;

-- name: alerts_beside_status
-- With $2, also those of the shore.
SELECT *, true AS active FROM alerts
WHERE cleared_at IS NULL AND (node = ANY($1) OR node IS NULL AND $2) AND (kind = ANY($3) OR node IS NULL) ORDER BY id;

-- name: claim_alerts
-- One that came and went unheard of over a day ago is no news.
UPDATE alerts SET tries = tries + 1, tell_at = now() + least($1::interval, interval '1 second' * 2 ^ least(tries, 20))
WHERE id IN (
  SELECT id FROM alerts WHERE tell_at <= now() AND (told > 0 OR tries > 0 OR coalesce(cleared_at, now()) > now() - interval '1 day')
  ORDER BY tell_at LIMIT $2 FOR UPDATE SKIP LOCKED
)
RETURNING *, cleared_at IS NULL AS active,
  CASE WHEN cleared_at IS NOT NULL THEN 'cleared' WHEN told > 0 THEN 'repeated' ELSE 'opened' END AS event;

-- name: confirm_alert
-- Each reminder waits twice as long as the last, up to eight times the first.
UPDATE alerts SET told = told + 1, tries = 0,
  tell_at = CASE WHEN cleared_at IS NULL THEN now() + $3::interval * 2 ^ least(told, 3) WHEN $2 THEN now() END
WHERE id = $1;

-- name: drop_old_alerts
DELETE FROM alerts WHERE id IN (SELECT id FROM alerts WHERE cleared_at < now() - $1::interval FOR UPDATE SKIP LOCKED);

-- name: note_certificate
INSERT INTO certificates VALUES ($1, $2) ON CONFLICT (role) DO UPDATE SET expires_at = $2;

-- name: standing_troubles
WITH running AS NOT MATERIALIZED (
  SELECT a.* FROM assignments a JOIN nodes n ON n.id = a.node WHERE a.state <> 'ended' AND NOT n.revoked
), blocks (node, rule, text, problems) AS (
  SELECT node, CASE WHEN starts_with(name, $4) THEN substr(name, length($4) + 1) END, last_error, NULL::jsonb
  FROM streams WHERE failures >= $3 AND received > settled
  UNION ALL SELECT node, rule, blocked, problems FROM running WHERE blocked IS NOT NULL OR state = 'refused'
  UNION ALL SELECT node, rule, e.blocked, NULL FROM emitting e JOIN running ON id = assignment WHERE e.blocked IS NOT NULL
  UNION ALL SELECT id, key, value, NULL FROM nodes, jsonb_each_text(report->'held') WHERE NOT revoked
  UNION ALL SELECT node, rule, job->>'reason', NULL FROM snapshots
  WHERE finished_at IS NULL AND state = 'failed' AND (purpose IN ('load', 'repair') OR job->>'healing' IS NOT NULL)
  UNION ALL SELECT node, rule, format('Conflict %s cannot go on. %s', id, failure), NULL FROM conflicts
  WHERE closed_at IS NULL AND failing_since < now() - interval '30 seconds'
)
SELECT 'silent_ship' AS kind, id AS node, NULL AS rule, NULL AS text, NULL::jsonb AS problems, 0::bigint AS count, last_seen AS at
FROM nodes WHERE token_hash IS NOT NULL AND last_seen < now() - $1::interval
UNION ALL SELECT CASE fault WHEN 'forgotten' THEN 'shore_restored' ELSE 'state_copied' END, id, NULL, fault, NULL, 0, NULL
FROM nodes WHERE fault IS NOT NULL
UNION ALL SELECT 'shore_restored', NULL, NULL, 'went_back', NULL, 0, NULL FROM store_clock WHERE went_back
UNION ALL SELECT 'capture_stalled', id, NULL, report->'capture'->>'reason', NULL, 0, NULL
FROM nodes WHERE NOT revoked AND fault IS NULL AND report->'capture'->>'state' IN ('stalled', 'failed', 'blocked')
UNION ALL (
  SELECT DISTINCT ON (node, rule) 'rule_blocked', node, rule, text, problems, 0, NULL::timestamptz FROM blocks b
  WHERE NOT EXISTS (SELECT FROM alerts a WHERE (a.kind, a.node, a.rule) = ('rule_halted', b.node, b.rule) AND cleared_at IS NULL)
  ORDER BY node, rule, text
)
UNION ALL SELECT 'rejections', node, rule, max(last_rejection), NULL, sum(rejected - resent)::bigint, NULL FROM flows f
WHERE rejected > resent AND EXISTS (SELECT FROM running a WHERE (a.node, a.rule) = (f.node, f.rule)) GROUP BY node, rule
UNION ALL (
  SELECT 'certificate_expiring', NULL, NULL, role, NULL::jsonb, 0, expires_at FROM certificates
  WHERE expires_at < now() + $2::interval ORDER BY expires_at, role LIMIT 1
);

-- name: active_alerts
SELECT kind, node, rule, message FROM alerts WHERE cleared_at IS NULL AND ($1::text IS NULL OR node = $1) AND kind ~ $2;
