-- name: signal
INSERT INTO workflow_outbox (kind, subject) SELECT $1, unnest($2::text[]);

-- name: due_signals
SELECT kind, subject, array_agg(id) AS ids FROM workflow_outbox WHERE not_before <= now()
GROUP BY kind, subject ORDER BY kind <> 'publication', kind <> 'snapshot', min(id) LIMIT $1;

-- name: drop_signals
DELETE FROM workflow_outbox WHERE id = ANY($1);

-- name: unfinished_workflows
SELECT 'publication' AS kind, id::text AS subject FROM publications WHERE NOT finished
UNION ALL SELECT 'conflict', id::text FROM conflicts WHERE closed_at IS NULL
UNION ALL SELECT 'delivery', node FROM deliveries WHERE followed
UNION ALL SELECT 'snapshot', id::text FROM snapshots WHERE finished_at IS NULL AND followed
EXCEPT SELECT kind, subject FROM workflow_outbox;

-- name: audit
INSERT INTO audit (actor, action, node, rule, subject, detail) VALUES ($1, $2, $3, $4, $5, $6);

-- name: audit_entries
SELECT * FROM audit
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::bigint IS NULL OR id < $3)
ORDER BY id DESC LIMIT $4;

-- name: raise_alert
INSERT INTO alerts (kind, node, rule, message) VALUES ($1, $2, $3, $4)
ON CONFLICT (kind, node, rule) WHERE cleared_at IS NULL DO UPDATE SET message = excluded.message;

-- name: clear_alert
UPDATE alerts SET cleared_at = now()
WHERE kind = $1 AND node IS NOT DISTINCT FROM $2 AND rule IS NOT DISTINCT FROM $3 AND cleared_at IS NULL;

-- name: alerts
SELECT *, cleared_at IS NULL AS active FROM alerts
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::bigint IS NULL OR id < $3)
ORDER BY id DESC LIMIT $4;

-- name: active_alerts
SELECT kind, node, rule, message FROM alerts WHERE cleared_at IS NULL AND ($1::text IS NULL OR node = $1) AND kind ~ $2;
