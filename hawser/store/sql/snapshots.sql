-- name: add_snapshots
INSERT INTO snapshots
SELECT s.* FROM jsonb_array_elements($1) new, jsonb_populate_record(
  NULL::snapshots, new || jsonb_build_object('id', nextval('snapshot_ids'), 'created_at', now(), 'job', new)
) s
RETURNING id;

-- name: save_snapshot
UPDATE snapshots SET (state, followed, keeps, assignment, waits_for, finished_at, job) = (
  SELECT state, followed, keeps, assignment, waits_for, finished_at, $2 FROM jsonb_populate_record(NULL::snapshots, $2)
)
WHERE id = $1;

-- name: snapshot
SELECT * FROM snapshots WHERE id = $1;

-- name: lock_node_of_snapshot
SELECT FROM nodes WHERE id = (SELECT node FROM snapshots WHERE id = $1) FOR NO KEY UPDATE;

-- name: unfinished_snapshots
SELECT * FROM snapshots WHERE node = $1 AND ($2::text IS NULL OR rule = $2) AND finished_at IS NULL ORDER BY id;

-- name: catch_ups_to_tell
-- Of new keys. With no node, only those of halted rules.
SELECT * FROM snapshots WHERE (rule, source, purpose) = ($2, $3, 'catch_up') AND finished_at IS NULL
  AND (node = $1 OR $1 IS NULL AND job->>'probes_for' IS NOT NULL) AND job->>'has_new_keys' IS DISTINCT FROM 'true'
ORDER BY id;

-- name: runnable
SELECT * FROM runnable WHERE node = $1 AND rule = $2 AND id >= $3 ORDER BY id DESC LIMIT 1;

-- name: wake_snapshots
UPDATE snapshots s SET followed = true FROM runnable r
WHERE (r.node, r.rule) = (s.node, s.rule) AND r.id >= s.since AND s.assignment IS DISTINCT FROM r.id
  AND s.finished_at IS NULL AND ($1::text[] IS NULL OR s.node = ANY($1))
RETURNING s.id;

-- name: snapshots_of_stopped
SELECT * FROM snapshots WHERE finished_at IS NULL AND assignment IN (SELECT assignment FROM emitting WHERE assignment <> ALL($1))
ORDER BY id;

-- name: waiting_snapshots
SELECT id FROM snapshots WHERE node = $1 AND finished_at IS NULL AND waits_for = $2;

-- name: forget_progress
WITH asked AS (DELETE FROM asks WHERE snapshot = $1)
DELETE FROM differences WHERE snapshot = $1;

-- name: end_snapshot
-- Its keys go once no snapshot seeks them, old differences after a day, as do slides, and verifications after a month.
-- A healing needs the last whole comparison, so that stays.
WITH asked AS (DELETE FROM asks WHERE snapshot = $1),
counted AS (UPDATE deliveries SET follow_ups = follow_ups + 1 WHERE node = $2 AND $5 NOT IN ('verify', 'slide')),
found AS (
  DELETE FROM sought WHERE (rule, source, purpose) = ($3, $4, $5) AND (node = $2 OR node = '' AND NOT EXISTS (
    SELECT FROM snapshots WHERE (rule, source, purpose) = ($3, $4, $5) AND finished_at IS NULL
  ))
), last AS (
  SELECT coalesce((SELECT id FROM whole_comparisons WHERE (node, rule) = ($2, $3) ORDER BY finished_at DESC LIMIT 1), 0) AS id
), old AS (
  DELETE FROM differences WHERE snapshot IN (
    SELECT id FROM snapshots WHERE (node, rule) = ($2, $3) AND finished_at < now() - interval '1 day' AND id <> (TABLE last)
  )
)
DELETE FROM snapshots WHERE (node, rule) = ($2, $3) AND (
  purpose = 'verify' AND finished_at < now() - interval '30 days' AND id <> (TABLE last)
  OR purpose = 'slide' AND id < (SELECT max(id) FROM snapshots WHERE (node, rule, purpose, state) = ($2, $3, 'slide', 'done'))
    AND finished_at < now() - interval '1 day'
);

-- name: others_have_sent
SELECT EXISTS (SELECT FROM flows WHERE rule = $2 AND direction = 'up' AND node <> $1 AND applied > 0) OR EXISTS (
  SELECT FROM snapshots WHERE rule = $2 AND source = 'ship' AND node <> $1 AND (job->'rows_total')::bigint > 0
);

-- name: has_sibling
-- Another rule that writes the same table on that end.
SELECT EXISTS (
  SELECT FROM assignments a JOIN rule_versions v USING (rule, version)
  WHERE a.rule <> $2 AND a.state <> 'ended' AND ($3 = 'shore' OR a.node = $1) AND v.definition->'table'->>$3 = $4
    AND v.definition->>'direction' <> CASE $3 WHEN 'shore' THEN 'down' ELSE 'up' END
);

-- name: running_assignments
-- One for each node and rule: the active one, or else the one that it is to run.
SELECT DISTINCT ON (node, rule) a.id, node, rule, state, v.definition, v.target
FROM assignments a JOIN rule_versions v USING (rule, version) JOIN nodes n ON n.id = a.node
WHERE state <> 'ended' AND (NOT n.revoked OR node = $1) AND ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2)
  AND EXISTS (SELECT FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted)
ORDER BY node, rule, state = 'active' DESC, a.id DESC;

-- name: scheduled_rules
SELECT rule, definition->>'verify_every' AS every FROM published JOIN rule_versions USING (rule, version)
WHERE definition->>'verify_every' IS DISTINCT FROM 'never';

-- name: due_to_verify
-- Each node has a moment of its own in every period, so that a fleet that was loaded together is not verified together.
-- It is due once that moment has passed, and half a period since the last comparison or else since the version was stored.
SELECT node FROM runnable r JOIN nodes n ON n.id = r.node, extract(epoch FROM $2::interval) AS period, LATERAL (
  SELECT coalesce(
    (SELECT max(finished_at) FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND purpose NOT IN ('resend', 'slide')),
    (SELECT v.created_at FROM assignments a JOIN rule_versions v USING (rule, version) WHERE a.id = r.id)
  ) AS at, period * (hashtext(r.node || '/' || r.rule) & 65535) / 65536 AS phase
) last
WHERE rule = $1 AND NOT n.revoked
  AND floor((extract(epoch FROM now()) + phase) / period) > floor((extract(epoch FROM last.at) + period / 2 + phase) / period)
  AND NOT EXISTS (SELECT FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND finished_at IS NULL AND since <= r.id);

-- name: windowed_rules
SELECT rule, definition->'dataset_window' AS dataset_window FROM published JOIN rule_versions USING (rule, version)
WHERE definition ? 'dataset_window';

-- name: due_to_slide
SELECT node FROM runnable r JOIN nodes n ON n.id = r.node WHERE rule = $1 AND NOT n.revoked AND NOT EXISTS (
  SELECT FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND purpose IN ('load', 'slide')
    AND (finished_at IS NULL AND since <= r.id OR finished_at > now() - $2::interval)
);

-- name: last_slide
SELECT max(created_at) FROM snapshots WHERE (node, rule, state) = ($1, $2, 'done') AND purpose IN ('load', 'slide');

-- name: last_automatic_verification
SELECT max(created_at) FROM snapshots WHERE (node, rule, purpose, actor) = ($1, $2, 'verify', $3);

-- name: list_snapshots
SELECT s.*, a.version, is_online(n.last_seen, n.token_hash, $1) AS online,
  n.paused, n.settings, CASE WHEN finished_at IS NULL THEN v.definition END AS definition
FROM snapshots s JOIN nodes n ON n.id = s.node JOIN assignments a ON a.id = coalesce(s.assignment, s.since)
JOIN rule_versions v ON (v.rule, v.version) = (a.rule, a.version)
WHERE ($2::bigint[] IS NULL OR s.id = ANY($2)) AND ($3::text IS NULL OR s.node = $3)
  AND ($4::text[] IS NULL OR s.rule = ANY($4)) AND ($5::text IS NULL OR purpose = $5)
  AND ($6::timestamptz IS NULL OR finished_at IS NULL OR finished_at >= $6) AND ($7::bigint IS NULL OR s.id < $7)
ORDER BY s.id DESC LIMIT $8;

-- name: busy_snapshots
-- Those that will move without a person, and those that a change's result waits for.
WITH RECURSIVE moving AS (
  SELECT id, node FROM snapshots s
  WHERE node = ANY($1) AND finished_at IS NULL AND state IN ('waiting', 'running') AND job->>'halt' IS NULL
    AND (waits_for IS NULL OR waits_for IN (SELECT id FROM snapshots WHERE finished_at IS NOT NULL AND id = s.waits_for))
    AND EXISTS (
      SELECT FROM assignments a
      WHERE (a.node, a.rule) = (s.node, s.rule) AND a.id >= s.since AND a.state IN ('waiting', 'active')
    )
  UNION SELECT s.id, s.node FROM snapshots s JOIN moving m ON (m.node, m.id) = (s.node, s.waits_for)
  WHERE s.finished_at IS NULL AND s.state = 'waiting'
)
SELECT DISTINCT ON (node) * FROM snapshots s
WHERE node = ANY($1) AND finished_at IS NULL AND (purpose <> 'verify' OR job->>'healing' IS NOT NULL) AND (
  id IN (SELECT id FROM moving) OR purpose = 'catch_up' AND EXISTS (
    SELECT FROM sought k WHERE (k.rule, k.source, k.purpose) = (s.rule, s.source, s.purpose) AND k.node IN (s.node, '')
  )
)
ORDER BY node, state <> 'running', id;
