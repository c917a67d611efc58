-- name: shore
SELECT moves, cursor, seq, boundary, fence, state, reason FROM shore;

-- name: shore_fence
SELECT fence FROM shore;

-- name: shore_rules
SELECT sources, staged FROM shore;

-- name: shore_renames
SELECT renames FROM shore;

-- name: set_renames
UPDATE shore SET renames = $1;

-- name: move_cursor
UPDATE shore SET cursor = $2, moves = moves + 1 WHERE moves = $1 RETURNING true;

-- name: set_shore_state
UPDATE shore SET state = $1, reason = $2;

-- name: stage
UPDATE shore SET staged = $1;

-- name: set_sources
UPDATE shore SET sources = $1;

-- name: due_to_emit
SELECT assignment, assignment IN (SELECT assignment FROM emitting) AS running, v.definition->'table'->>'shore' AS source
FROM (SELECT assignment FROM due_to_emit) due JOIN assignments a ON a.id = assignment JOIN rule_versions v USING (rule, version);

-- name: unstarted_rules
SELECT rule FROM due_to_emit WHERE node = $1 EXCEPT SELECT rule FROM emitting JOIN assignments ON id = assignment WHERE node = $1;

-- name: shore_sources
-- Of the versions that it runs, has staged or may yet stage.
SELECT DISTINCT v.definition->'table'->>'shore' FROM rule_versions v
WHERE v.definition->>'direction' <> 'up' AND EXISTS (
  SELECT FROM assignments a, shore WHERE (a.rule, a.version) = (v.rule, v.version)
    AND (a.state <> 'ended' OR a.id IN (SELECT assignment FROM emitting) OR staged->'assignments' @> to_jsonb(a.id))
);

-- name: set_emitting
WITH stopped AS (DELETE FROM emitting WHERE assignment NOT IN (SELECT unnest($1::bigint[])))
INSERT INTO emitting SELECT unnest($1), $2 ON CONFLICT DO NOTHING;

-- name: emitting
SELECT a.id, a.node, a.rule, a.version, a.bindings, e.blocked,
  EXISTS (SELECT FROM snapshots s WHERE (s.node, s.rule) = (a.node, a.rule) AND finished_at IS NULL AND keeps) AS keeps
FROM emitting e JOIN assignments a ON a.id = e.assignment ORDER BY a.rule, a.version, a.id;

-- name: block_emitting
UPDATE emitting SET blocked = $2 WHERE assignment = ANY($1);

-- name: rule_on_shore
-- Whole rows go to all who share a command with a ship that loads, so one that is away does not count.
-- `disputes` has each of the identities in $2 that is in an open conflict, with that conflict's ship.
SELECT EXISTS (SELECT FROM stale WHERE rule = $1) AS has_stale, ARRAY(
  SELECT node FROM snapshots s JOIN nodes n ON n.id = s.node
  WHERE (rule, source, purpose) = ($1, 'shore', 'load') AND finished_at IS NULL AND last_seen > now() - interval '2 minutes'
) AS loading, ARRAY(
  SELECT (identity, node) FROM conflicts WHERE identity = ANY($2) AND closed_at IS NULL
  UNION SELECT (rival, node) FROM conflicts WHERE rival = ANY($2) AND closed_at IS NULL ORDER BY 1
) AS disputes;

-- name: written_since_evidence
-- Of the conflicts in $1, those whose key the shore has written since it read its row for them.
SELECT c.id FROM conflicts c WHERE c.id = ANY($1) AND c.rival IS NULL AND EXISTS (
  SELECT FROM own_writes w JOIN members m ON (m.node, m.audience) = (c.node, w.audience)
  WHERE w.key = c.identity AND w.origin <> c.node AND w.seq > c.shore_seq
);

-- name: stale_copies
SELECT key_hash, party, baseline FROM stale WHERE rule = $1 AND key_hash = ANY($2);

-- name: replace_stale
WITH old AS (DELETE FROM stale WHERE rule = $1 AND key_hash = $2)
INSERT INTO stale SELECT $1, $2, * FROM unnest($3::text[], $4::bytea[]);

-- name: grow_audience
INSERT INTO audiences AS a VALUES ($1, $2, $3, $4, $5) ON CONFLICT (id) DO UPDATE SET last_seq = greatest(a.last_seq, $2),
  changes = a.changes + $3, outside_events = a.outside_events + $4, outside_bytes = a.outside_bytes + $5;

-- name: known_audiences
SELECT id FROM audiences WHERE id = ANY($1);

-- name: add_members
INSERT INTO members (node, assignment, audience, rule) SELECT *, $3, $4 FROM unnest($1::text[], $2::bigint[]);

-- name: count_own
UPDATE members SET own = own + $3 WHERE node = $1 AND audience = $2;

-- name: add_commands
INSERT INTO commands VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14);

-- name: add_own_writes
INSERT INTO own_writes SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::text[], $4::bigint[], $5::bigint[])
ON CONFLICT (key, audience, origin) DO UPDATE SET seq = excluded.seq, committed_ms = excluded.committed_ms;

-- name: add_replaced_rows
INSERT INTO replaced_rows SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::text[], $5::bytea[], $6::bytea[]);

-- name: add_seen
INSERT INTO seen VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (node, epoch, rule, shore_seq) DO UPDATE SET ship_seq = greatest(seen.ship_seq, excluded.ship_seq);

-- name: compact_seen
-- Of what precedes a ship's oldest unanswered command, only the latest counts.
WITH horizon AS (
  SELECT id, epoch, coalesce((SELECT min(seq) FROM unanswered WHERE node = id), (SELECT seq + 1 FROM shore)) AS seq
  FROM nodes WHERE id IN (SELECT node FROM seen)
), latest AS (
  SELECT node, s.epoch, rule, max(shore_seq) AS shore_seq FROM seen s JOIN horizon h ON h.id = s.node
  WHERE shore_seq < h.seq OR s.epoch < h.epoch GROUP BY node, s.epoch, rule
)
DELETE FROM seen s USING latest l WHERE (s.node, s.epoch, s.rule) = (l.node, l.epoch, l.rule) AND s.shore_seq < l.shore_seq;

-- name: latest_seen
SELECT DISTINCT ON (rule) rule, ship_seq FROM seen
WHERE node = $1 AND epoch = $2 AND rule IN (SELECT rule FROM assignments WHERE node = $1 AND state <> 'ended')
ORDER BY rule, shore_seq DESC;

-- name: seen_between
SELECT shore_seq, ship_seq FROM seen WHERE (node, epoch, rule) = ($1, $2, $3) AND shore_seq < $5 AND shore_seq >= coalesce(
  (SELECT max(shore_seq) FROM seen WHERE (node, epoch, rule) = ($1, $2, $3) AND shore_seq < $4), 0
)
ORDER BY shore_seq;

-- name: note_answers
-- Its Delivery workflow hears of them at most every few seconds. A signal that is already in the outbox cannot stand in
-- for this one, because the dispatcher may have sent it.
WITH counted AS (UPDATE deliveries SET follow_ups = follow_ups + $2, answered_at = now() WHERE node = $1 RETURNING followed)
INSERT INTO workflow_outbox (kind, signal, subject, not_before)
SELECT 'delivery', 'results_recorded', $1, now() + interval '5 seconds' FROM counted WHERE followed;

-- name: follow_deliveries
UPDATE deliveries SET followed = true WHERE node IN (
  SELECT node FROM deliveries d WHERE NOT followed AND EXISTS (
    SELECT FROM members m JOIN audiences a ON a.id = m.audience WHERE m.node = d.node AND a.last_seq > d.checkpoint
  )
  FOR UPDATE SKIP LOCKED
)
RETURNING node;

-- name: advance_delivery
WITH oldest AS (
  SELECT min(seq) AS seq, min(emitted_at) AS emitted_at FROM (
    SELECT seq, emitted_at FROM unanswered WHERE node = $1 UNION ALL SELECT seq, now() FROM fetching WHERE node = $1 AND epoch = 0
  ) open
), first_page AS (
  SELECT min(page.emitted_at) AS emitted_at FROM members m JOIN deliveries d USING (node), LATERAL (
    SELECT emitted_at FROM commands c WHERE c.audience = m.audience AND c.page > d.checkpoint AND c.origin <> m.node ORDER BY page LIMIT 1
  ) page WHERE node = $1
)
UPDATE deliveries SET checkpoint = greatest(checkpoint, coalesce(oldest.seq - 1, shore.seq)) FROM oldest, first_page, shore
WHERE node = $1 RETURNING received, checkpoint, extract(epoch FROM now() - oldest.emitted_at)::float8 AS waited_seconds,
  (SELECT max(last_seq) FROM members JOIN audiences ON id = audience WHERE node = $1) AS emitted,
  EXISTS (SELECT FROM alerts a WHERE a.kind = 'delivery_overdue' AND a.node = $1 AND cleared_at IS NULL) AS is_alerted,
  first_page.emitted_at, received_at, answered_at;

-- name: stop_following
UPDATE deliveries SET followed = false WHERE node = $1;

-- name: clean_up_commands
WITH passed AS (
  SELECT audience, (SELECT min(checkpoint) FROM members JOIN deliveries USING (node) WHERE audience = m.audience) AS seq
  FROM members m WHERE node = $1
    AND (EXISTS (SELECT FROM commands WHERE audience = m.audience) OR EXISTS (SELECT FROM own_writes WHERE audience = m.audience))
), forgotten AS (
  DELETE FROM own_writes w USING passed p WHERE w.audience = p.audience AND w.seq <= p.seq
    AND NOT EXISTS (SELECT FROM conflicts WHERE identity = w.key AND closed_at IS NULL)
    AND NOT EXISTS (SELECT FROM conflicts WHERE rival = w.key AND closed_at IS NULL)
), outlived AS (
  DELETE FROM replaced_rows r USING passed p WHERE r.audience = p.audience AND r.seq <= p.seq
    AND NOT EXISTS (SELECT FROM conflicts WHERE identity = r.key AND closed_at IS NULL)
)
DELETE FROM commands c USING passed p WHERE c.audience = p.audience AND c.page <= p.seq;

-- name: follow_ups
SELECT coalesce(sum(follow_ups), 0)::bigint AS count,
  EXISTS (SELECT FROM emitting JOIN assignments ON id = assignment WHERE node = ANY($1)) AS emits
FROM deliveries WHERE node = ANY($1);

-- name: unanswered
SELECT node, min(seq) AS seq FROM unanswered WHERE node = ANY($1) AND seq <= $2 GROUP BY node;

-- name: answered_pages
SELECT first_seq, changes, emitted_at FROM unfinished WHERE node = $1 AND last_seq <= ($2::jsonb->rule)::bigint;
