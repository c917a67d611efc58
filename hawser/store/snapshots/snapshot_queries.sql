-- name: add_chunk_requests
-- The table `asks` holds the chunk requests. One that has no number is queued, and not issued yet.
INSERT INTO asks (snapshot, node, source, onward, body) VALUES ($1, $2, $3, $4, $5);

-- name: count_chunk_requests
-- Also deletes the snapshot's requests that are both read and answered.
WITH ended AS (DELETE FROM asks WHERE snapshot = $2 AND read AND answered)
SELECT count(*) FILTER (WHERE snapshot = $2) AS unfinished,
  count(*) FILTER (WHERE snapshot = $2 AND number IS NULL) AS queued,
  count(*) FILTER (WHERE snapshot = $2 AND number IS NOT NULL) AS in_flight,
  count(*) FILTER (WHERE snapshot <> $2) AS others_in_flight
FROM asks WHERE (snapshot = $2 OR node = $1 AND number IS NOT NULL) AND NOT (read AND answered);

-- name: next_chunk_requests
SELECT id, source, body, nextval('ask_numbers') AS number
FROM (SELECT * FROM asks WHERE snapshot = $1 AND number IS NULL ORDER BY onward, id LIMIT $2) queued;

-- name: issue_chunk_request
UPDATE asks SET number = $2, body = $3, issued_at = now() WHERE id = $1;

-- name: chunk_requests_for_shore
-- The issued requests that the shore, as their source, has yet to read.
SELECT body FROM asks WHERE source = 'shore' AND number IS NOT NULL AND NOT read ORDER BY number LIMIT $1;

-- name: mark_request_read
UPDATE asks SET read = true WHERE ($1::text IS NULL OR node = $1) AND number = $2 RETURNING snapshot, answered;

-- name: mark_request_answered
UPDATE asks SET answered = true WHERE node = $1 AND number = $2 AND NOT answered
RETURNING id, snapshot, body, extract(epoch FROM now() - issued_at)::float8 AS seconds;

-- name: requeue_chunk_request
UPDATE asks SET number = NULL, read = false, answered = false WHERE id = $1;

-- name: add_differences
-- A key that is stored already keeps its `due`. Here and below, mismatch 0 is missing, 1 is extra, and 2 is different.
INSERT INTO differences AS d (snapshot, key, mismatch, baseline, due)
SELECT $1, * FROM unnest($2::bytea[], $3::smallint[], $4::bytea[], $5::boolean[])
ON CONFLICT (snapshot, key_hash) DO UPDATE SET mismatch = excluded.mismatch, baseline = excluded.baseline, mended = false,
  columns = NULL, held = NULL, disputed = false;

-- name: describe_differences
UPDATE differences SET columns = $3, held = $4 WHERE snapshot = $1 AND key_hash = sha256($2);

-- name: lost_columns
-- The `lost` columns of the rule's catch-ups, until a comparison of all rows has found the ends equal.
SELECT DISTINCT jsonb_array_elements_text(job->'lost') FROM snapshots s
WHERE (rule, node, purpose) = ($2, $1, 'catch_up') AND NOT EXISTS (
  SELECT FROM snapshots later WHERE (later.rule, later.node, later.state) = ($2, $1, 'done') AND later.id >= s.id
    AND later.purpose IN ('verify', 'repair', 'catch_up') AND later.job->'unmended' = '0'
);

-- name: mark_repaired
UPDATE differences SET mended = true WHERE snapshot = $1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: take_due_differences
-- Returns the next differences to repair, which are then no longer due. Also keeps the values that the repair replaces.
WITH taken AS (SELECT * FROM differences WHERE snapshot = $1 AND due ORDER BY id LIMIT $2),
sent AS (UPDATE differences SET due = false, held = NULL WHERE id IN (SELECT id FROM taken)),
kept AS (
  INSERT INTO replaced_values (snapshot, assignment, key, deleted, columns, held)
  SELECT $1, $3, key, mismatch = 1, columns, held FROM taken WHERE held IS NOT NULL AND NOT disputed ORDER BY id
)
SELECT key, baseline, disputed, mismatch FROM taken ORDER BY id;

-- name: count_extras_among
SELECT count(*) FROM differences WHERE snapshot = $1 AND mismatch = 1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: forget_extras
-- Deletes the snapshot's extra rows from its differences, except for the keys that it was given.
DELETE FROM differences d USING snapshots s WHERE d.snapshot = $1 AND s.id = $1 AND mismatch = 1 AND NOT EXISTS (
  SELECT FROM sought k WHERE (k.rule, k.source, k.purpose, k.node, k.key_hash) = (s.rule, s.source, s.purpose, s.node, d.key_hash)
);

-- name: count_differences
-- A conflict explains a difference if it may still have been unsettled when the row was compared.
SELECT count(*) FILTER (WHERE mismatch = 0) AS missing, count(*) FILTER (WHERE mismatch = 1) AS extra,
  count(*) FILTER (WHERE mismatch = 2) AS different, count(*) FILTER (WHERE NOT mended) AS unmended,
  count(*) FILTER (WHERE NOT mended AND disputed.key_hash IS NULL) AS unexplained
FROM differences d LEFT JOIN (
  SELECT DISTINCT unnest(ARRAY[c.key_hash, c.rival_key_hash]) AS key_hash FROM conflicts c JOIN snapshots s USING (node, rule)
  WHERE s.id = $1 AND (closed_at IS NULL OR closed_at > coalesce((s.job->>'compared_at')::timestamptz, s.created_at) AND NOT diverged)
) disputed USING (key_hash)
WHERE snapshot = $1;

-- name: sought_keys
-- One page of the keys that a catch-up or a resend must repair. The node '' has the keys that are for any ship.
SELECT key, key_hash FROM sought WHERE (rule, source, purpose, node) = ($1, $2, $3, $4) AND key_hash > $5
ORDER BY key_hash LIMIT $6;

-- name: settle_kept
-- Gives each change that was kept back for a catch-up the result of its row's repair, and adds those to the flow's
-- counts. A refusal ($4) rejects all that are not in conflict. If $6 is true they are the ship's changes, else its commands.
WITH ended AS (
  SELECT e.epoch, e.seq, c.id AS conflict,
    CASE WHEN c.id IS NOT NULL THEN 'conflicted' WHEN $4::text IS NOT NULL OR NOT d.mended THEN 'rejected' ELSE 'applied' END AS status
  FROM exceptions e LEFT JOIN differences d ON (d.snapshot, d.key_hash) = ($1, e.fetching)
  LEFT JOIN LATERAL (
    SELECT max(id) AS id FROM conflicts c WHERE (c.node, c.rule, c.key_hash) = ($2, $3, d.key_hash)
      AND (closed_at IS NULL OR closed_at > (SELECT created_at FROM snapshots WHERE id = $1))
  ) c ON true
  WHERE (e.node, e.rule) = ($2, $3) AND e.result IS NULL AND e.reason = $5 AND (e.epoch > 0) = $6
), settled AS (
  UPDATE exceptions e SET conflict = ended.conflict,
    result = CASE status
      WHEN 'conflicted' THEN CASE WHEN $6 THEN 'CONFLICT_RECORDED' ELSE 'COMMAND_CONFLICT_REPORTED' END
      ELSE CASE WHEN $6 THEN '' ELSE 'COMMAND_' END || upper(status)
    END,
    reason = CASE status WHEN 'rejected' THEN coalesce($4, 'its row could not be sent when the rule resumed') END
  FROM ended WHERE (e.node, e.epoch, e.seq) = ($2, ended.epoch, ended.seq) RETURNING e.epoch, status, e.reason
), counts AS (
  SELECT count(*) FILTER (WHERE status = 'applied') AS applied, count(*) FILTER (WHERE status = 'rejected') AS rejected,
    count(*) FILTER (WHERE status = 'conflicted') AS conflicted, max(reason) AS reason
  FROM settled WHERE epoch IN (0, (SELECT epoch FROM nodes WHERE id = $2))
)
UPDATE flows f SET applied = f.applied + c.applied, rejected = f.rejected + c.rejected,
  conflicted = f.conflicted + c.conflicted, last_rejection = coalesce(c.reason, last_rejection)
FROM counts c WHERE (node, rule, direction) = ($2, $3, CASE WHEN $6 THEN 'up' ELSE 'down' END);

-- name: settle_shores_kept
-- Records the results of the shore's own changes that were kept back, once the rule's last catch-up from it has finished.
UPDATE exceptions SET result = CASE WHEN $2::text IS NULL THEN 'FORWARDED' ELSE 'REJECTED' END, reason = $2
WHERE (node, rule) = ('shore', $1) AND result IS NULL AND NOT EXISTS (
  SELECT FROM snapshots WHERE (rule, source, purpose) = ($1, 'shore', 'catch_up') AND finished_at IS NULL
);

-- name: mark_detected_due
-- Marks the node's open DETECTED conflicts for their workflows to read again, and returns their ids.
UPDATE conflicts SET due = true WHERE node = $1 AND closed_at IS NULL AND state = 'DETECTED' RETURNING id;

-- name: has_unapplied_changes
-- Whether the rule has a rejected change that was not sent again, or a cancelled conflict.
SELECT EXISTS (SELECT FROM flows WHERE (node, rule) = ($1, $2) AND rejected > resent)
  OR EXISTS (SELECT FROM conflicts WHERE (node, rule, state) = ($1, $2, 'CANCELLED'));

-- name: dispute_keys
-- Marks differences whose repair must open a conflict, and not replace the row.
UPDATE differences SET disputed = true WHERE snapshot = $1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: add_snapshots
-- Fills the columns from the fields of each JSON record, and keeps the whole record in `job`.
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

-- name: runnable
-- The latest assignment of the rule, from $3 on, that both ends run.
SELECT id, ship_position, shore_position FROM runnable WHERE node = $1 AND rule = $2 AND id >= $3
ORDER BY id DESC LIMIT 1;

-- name: wake_snapshots
-- Returns the unfinished snapshots that can be bound to another assignment, and notes that each now has a workflow.
UPDATE snapshots s SET followed = true FROM runnable r
WHERE (r.node, r.rule) = (s.node, s.rule) AND r.id >= s.since AND s.assignment IS DISTINCT FROM r.id
  AND s.finished_at IS NULL AND ($1::text[] IS NULL OR s.node = ANY($1))
RETURNING s.id;

-- name: snapshots_of_stopped
-- The unfinished snapshots of the assignments that the shore makes commands under, except for those in $1.
SELECT * FROM snapshots WHERE finished_at IS NULL AND assignment IN (SELECT assignment FROM emitting WHERE assignment <> ALL($1))
ORDER BY id;

-- name: waiting_snapshots
SELECT id FROM snapshots WHERE node = $1 AND finished_at IS NULL AND waits_for = $2;

-- name: forget_progress
WITH requests AS (DELETE FROM asks WHERE snapshot = $1)
DELETE FROM differences WHERE snapshot = $1;

-- name: end_snapshot
-- Cleans up after a finished snapshot. Deletes its chunk requests, and its keys once no snapshot seeks them. Also deletes
-- the rule's differences and slides after a day, and its verifications after a month. The last whole comparison stays,
-- because a healing needs it.
WITH requests AS (DELETE FROM asks WHERE snapshot = $1),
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
-- Whether another node has sent rows to the shore under the rule.
SELECT EXISTS (SELECT FROM flows WHERE rule = $2 AND direction = 'up' AND node <> $1 AND applied > 0) OR EXISTS (
  SELECT FROM snapshots WHERE rule = $2 AND source = 'ship' AND node <> $1 AND (job->'rows_total')::bigint > 0
);

-- name: has_sibling
-- Whether another rule writes the same table on that end.
SELECT EXISTS (
  SELECT FROM assignments a JOIN rule_versions v USING (rule, version)
  WHERE a.rule <> $2 AND a.state <> 'ended' AND ($3 = 'shore' OR a.node = $1) AND v.definition->'table'->>$3 = $4
    AND v.definition->>'direction' <> CASE $3 WHEN 'shore' THEN 'down' ELSE 'up' END
);

-- name: running_assignments
-- One assignment for each node and rule: the active one, or else the one that the node is to run.
SELECT DISTINCT ON (node, rule) a.id, node, rule, state, v.definition, v.target
FROM assignments a JOIN rule_versions v USING (rule, version) JOIN nodes n ON n.id = a.node
WHERE state <> 'ended' AND (NOT n.revoked OR node = $1) AND ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2)
  AND EXISTS (SELECT FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted)
ORDER BY node, rule, state = 'active' DESC, a.id DESC;

-- name: last_slide
-- When the rule's last successful load or slide was created.
SELECT max(created_at) FROM snapshots WHERE (node, rule, state) = ($1, $2, 'done') AND purpose IN ('load', 'slide');
