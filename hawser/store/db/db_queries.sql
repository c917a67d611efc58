-- name: add_signals
INSERT INTO workflow_outbox (kind, signal, subject) SELECT $1, $2, unnest($3::text[]);

-- name: add_conflict_signals
-- A conflict that is decided in a set has no workflow of its own, so its signal goes to the set's workflow.
INSERT INTO workflow_outbox (kind, signal, subject)
SELECT CASE WHEN in_set THEN 'conflict_set' ELSE 'conflict' END AS kind, $1,
  CASE WHEN in_set THEN node || '/' || rule ELSE id::text END AS subject
FROM conflicts WHERE id = ANY($2) GROUP BY kind, subject ORDER BY min(id);

-- name: due_signals
-- Returns all signals of each workflow that has one due. Workflows that stand for many rows go first.
-- A time over a minute ahead counts as due, because no delay is that long unless the clock has been set back.
SELECT kind, subject, array_agg(id) AS ids, array_agg(DISTINCT signal) AS signals FROM workflow_outbox GROUP BY kind, subject
HAVING bool_or(not_before <= now() OR not_before > now() + interval '1 minute')
ORDER BY kind <> 'publication', kind <> 'snapshot', kind <> 'conflict_set', min(id) LIMIT $1;

-- name: drop_signals
DELETE FROM workflow_outbox WHERE id = ANY($1);

-- name: delay_signals
UPDATE workflow_outbox SET not_before = now() + interval '5 seconds' WHERE id = ANY($1);

-- name: unfinished_workflows
-- The workflows that should be running, except those that a waiting signal will start anyway.
SELECT 'publication' AS kind, id::text AS subject FROM publications WHERE NOT finished
UNION ALL SELECT 'conflict', id::text FROM conflicts WHERE closed_at IS NULL AND NOT in_set
UNION ALL SELECT 'conflict_set', node || '/' || rule FROM conflicts WHERE in_set AND (due OR closed_at IS NULL) GROUP BY 2
UNION ALL SELECT 'delivery', node FROM deliveries WHERE followed
UNION ALL SELECT 'snapshot', id::text FROM snapshots WHERE finished_at IS NULL AND followed
EXCEPT SELECT kind, subject FROM workflow_outbox;

-- name: audit
-- Adds an audit entry. At commit, a trigger moves the draft into the hash chain of the table `audit`.
INSERT INTO audit_drafts (actor, action, node, rule, subject, detail) VALUES ($1, $2, $3, $4, $5, $6);

-- name: audit_entries
-- Newest first, or oldest first if $6 is given.
SELECT * FROM audit
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::text IS NULL OR actor = $3)
  AND ($4::text IS NULL OR starts_with(action, $4)) AND ($5::bigint IS NULL OR id < $5) AND ($6::bigint IS NULL OR id > $6)
ORDER BY CASE WHEN $6 IS NOT NULL THEN id END, id DESC LIMIT $7;

-- name: may_alter_audit
-- Whether this account can write to the audit trail directly, which it should not be able to.
SELECT has_table_privilege('audit', 'INSERT, UPDATE, DELETE, TRUNCATE');

-- name: raise_alert
-- If the alert is active already, only its message changes.
INSERT INTO alerts (kind, node, rule, message) VALUES ($1, $2, $3, $4)
ON CONFLICT (kind, node, rule) WHERE cleared_at IS NULL DO UPDATE SET message = excluded.message;

-- name: clear_alert
-- Also makes the alert due for the webhook.
UPDATE alerts SET cleared_at = now(), tell_at = now()
WHERE kind = $1 AND (node = $2 OR node IS NULL AND $2 IS NULL) AND rule IS NOT DISTINCT FROM $3 AND cleared_at IS NULL;

-- name: alerts
SELECT id, kind, node, rule, message, raised_at, cleared_at, cleared_at IS NULL AS active FROM alerts
WHERE ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND ($3::text IS NULL OR kind = $3)
  AND ($4::boolean IS NULL OR (cleared_at IS NULL) = $4) AND ($5::bigint IS NULL OR id < $5)
ORDER BY id DESC LIMIT $6;

-- name: record_certificate
-- Records when the TLS certificate of an HTTP role expires.
INSERT INTO certificates VALUES ($1, $2) ON CONFLICT (role) DO UPDATE SET expires_at = $2;

-- name: active_alerts
SELECT kind, node, rule, message FROM alerts WHERE cleared_at IS NULL AND ($1::text IS NULL OR node = $1) AND kind ~ $2;

-- name: add_results
INSERT INTO results
  (node, epoch, rule, assignment, origin, audience, first_seq, last_seq, key_hashes, receipts, finished_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11);

-- name: add_exceptions
INSERT INTO exceptions VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING;

-- name: add_skipped
INSERT INTO spared VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: find_results
-- Returns the newest runs of receipts that may contain a matching change. Epoch 0 stands for the shore's changes.
SELECT r.id, r.node, r.epoch, r.origin, r.assignment, r.receipts, r.finished_at, x.exceptions,
  (SELECT jsonb_object_agg(m.node, coalesce(f.through, 0)) FROM members m
   LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down')
   WHERE m.audience = r.audience AND m.node <> r.origin AND ($3::text IS NULL OR m.node = $3)
  ) AS answered_through, ARRAY(SELECT id FROM nodes WHERE retired) AS retired_nodes
FROM results r, LATERAL (
  SELECT jsonb_agg(jsonb_build_array(node, seq, result, reason, conflict, fate)) AS exceptions, array_agg(result) AS results
  FROM (
    SELECT node, rule, seq, result, reason, conflict, NULL::bigint AS fate FROM exceptions
    WHERE r.epoch > 0 AND (node, epoch) = (r.node, r.epoch)
    UNION ALL SELECT node, rule, seq, result, reason, conflict, NULL FROM exceptions
    WHERE r.epoch = 0 AND epoch = 0 AND ($3::text IS NULL OR node = $3)
    -- Skipped changes. A negative `fate` is an expiry. A merged change has the result of the change that absorbed it.
    UNION ALL SELECT s.node, s.rule, own.seq, CASE
        WHEN fate < 0 THEN 'EXPIRED_APPROVED' WHEN a.seq IS NOT NULL THEN a.result
        WHEN s.epoch = 0 THEN 'COMMAND_APPLIED' ELSE 'APPLIED'
      END, a.reason, a.conflict, fate
    FROM spared s CROSS JOIN unnest(seqs, fates) AS own (seq, fate)
    LEFT JOIN exceptions a ON (a.node, a.epoch, a.seq) = (s.node, s.epoch, fate)
    WHERE (s.rule, s.epoch) = (r.rule, r.epoch) AND s.last_seq >= r.first_seq AND s.first_seq <= r.last_seq
      AND CASE WHEN r.epoch = 0 THEN $3 IS NULL OR s.node = $3 ELSE s.node = r.node END
  ) e WHERE e.seq BETWEEN r.first_seq AND r.last_seq AND e.rule = r.rule
) x
WHERE r.id <= $1
  AND ($2::text IS NULL OR r.rule = $2)
  AND ($3 IS NULL OR r.node = $3 OR r.origin <> $3 AND r.audience IN (SELECT audience FROM members WHERE node = $3))
  AND ($4::integer IS NULL OR r.key_hashes @> ARRAY[$4])
  AND ($5::text IS NULL OR $5 = ANY(x.results)
    OR $5 = 'EXPIRED_APPROVED' AND r.audience IN (SELECT audience FROM members JOIN nodes ON id = node WHERE retired)
    OR $5 = 'APPLIED' AND r.epoch > 0 OR $5 IN ('FORWARDED', 'COMMAND_APPLIED') AND r.epoch = 0)
  AND ($6::integer IS NULL OR r.epoch = $6 AND r.last_seq >= $7 AND r.first_seq <= $7)
ORDER BY r.id DESC LIMIT 20;

-- name: list_rejections
-- Newest first. A rejection can come with several runs, because runs of other origins and versions overlap its own.
SELECT e.number, e.node, e.epoch, e.seq, e.result, e.reason, e.resent, r.origin, r.assignment, r.receipts, r.finished_at
FROM (
  SELECT * FROM exceptions
  WHERE result IN ('REJECTED', 'COMMAND_REJECTED') AND ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2)
    AND ($3 OR NOT resent) AND ($4::bigint IS NULL OR number < $4)
  ORDER BY number DESC LIMIT $5
) e JOIN LATERAL (
  SELECT * FROM results r
  WHERE (r.node, r.epoch, r.rule) = (CASE e.epoch WHEN 0 THEN 'shore' ELSE e.node END, e.epoch, e.rule) AND r.last_seq >= e.seq
    AND (r.audience IS NULL OR EXISTS (SELECT FROM members m WHERE (m.node, m.audience) = (e.node, r.audience)))
  ORDER BY r.last_seq LIMIT 20
) r ON r.first_seq <= e.seq
ORDER BY e.number DESC;

-- name: assignments
SELECT a.id, a.version, a.bindings, a.parents, v.definition AS rule, v.target
FROM assignments a JOIN rule_versions v USING (rule, version) WHERE a.id = ANY($1) ORDER BY a.id;

-- name: running_assignment_ids
-- For each rule, the active assignment, or else the newest that has not ended.
SELECT DISTINCT ON (rule) id FROM assignments WHERE node = $1 AND state <> 'ended' ORDER BY rule, state = 'active' DESC, id DESC;
