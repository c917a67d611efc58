-- name: drop_uncommitted_letters
DELETE FROM unread_letters WHERE (node, epoch, stream) = ($1, $2, $3) AND turn > $4;

-- name: keep_letters
INSERT INTO unread_letters (node, epoch, stream, turn, fingerprint, body) SELECT $1, $2, $3, $4, * FROM unnest($5::bytea[], $6::bytea[]);

-- name: forget_letters
-- Those of one stream are read in the order in which they were kept.
DELETE FROM unread_letters l USING (
  SELECT node, epoch, stream, max(id) AS id FROM unread_letters JOIN unnest($1::text[], $2::bytea[]) AS read (node, fingerprint)
  USING (node, fingerprint) GROUP BY 1, 2, 3
) last
WHERE (l.node, l.epoch, l.stream) = (last.node, last.epoch, last.stream) AND l.id <= last.id;

-- name: unread_letters
SELECT l.node, l.epoch, stream, turn, body, coalesce(settled, 0) AS settled
FROM unread_letters l JOIN nodes n ON (n.id, n.epoch) = (l.node, l.epoch)
LEFT JOIN streams s ON (s.node, s.epoch, s.name) = (l.node, l.epoch, l.stream) ORDER BY l.id;

-- name: restore_seen
-- What a gap has swallowed of the shore's progress is known from the results.
INSERT INTO seen SELECT node, epoch, rule, $1, through FROM flows f JOIN nodes n ON n.id = f.node
WHERE direction = 'up' AND through > 0 AND EXISTS (
  SELECT FROM assignments a JOIN rule_versions v USING (rule, version)
  WHERE (a.node, a.rule) = (f.node, f.rule) AND a.state <> 'ended' AND v.definition->>'direction' = 'both'
)
ON CONFLICT (node, epoch, rule, shore_seq) DO UPDATE SET ship_seq = greatest(seen.ship_seq, excluded.ship_seq);

-- name: shore_targets
-- One assignment of each version of a ship-to-shore rule whose table is among $1.
SELECT DISTINCT ON (rule, version) a.id FROM rule_versions v JOIN assignments a USING (rule, version)
WHERE v.definition->>'direction' = 'up' AND lower(v.definition->'table'->>'shore') = ANY($1) AND a.state <> 'ended';

-- name: add_target_edits
WITH old AS (DELETE FROM target_edits WHERE id <= (SELECT max(id) FROM target_edits) - $3)
INSERT INTO target_edits (rule, key_hash) SELECT $1, sha256(unnest($2::bytea[])) ON CONFLICT DO NOTHING;

-- name: target_edits
SELECT number FROM unnest($2::bytea[]) WITH ORDINALITY AS asked (key, number)
WHERE EXISTS (SELECT FROM target_edits WHERE rule = $1 AND key_hash IN (sha256(key), sha256('\x90'))) ORDER BY number;

-- name: enrolled_nodes
SELECT id FROM nodes WHERE NOT retired AND epoch > 0 ORDER BY id;

-- name: rules_healed_of
SELECT DISTINCT rule FROM snapshots
WHERE rule IN (SELECT rule FROM assignments WHERE node = $1) AND node = $1 AND purpose = 'catch_up' AND job->'healing'->>'cause' = $2;

-- name: rules_that_have_run
SELECT DISTINCT rule FROM assignments WHERE node = $1 AND start_position IS NOT NULL;

-- name: has_unapplied_changes
SELECT EXISTS (SELECT FROM flows WHERE (node, rule) = ($1, $2) AND rejected > resent)
  OR EXISTS (SELECT FROM conflicts WHERE (node, rule, state) = ($1, $2, 'CANCELLED'));

-- name: count_recent_probes
SELECT count(*) FROM snapshots
WHERE (rule, node, purpose) = ($2, $1, 'verify') AND job->>'healing' IS NOT NULL AND created_at > now() - interval '1 day';

-- name: last_whole_comparison
-- Of the rule of the snapshot $1, before that was made.
SELECT earlier.id FROM snapshots s JOIN whole_comparisons earlier USING (node, rule)
WHERE s.id = $1 AND earlier.finished_at <= s.created_at ORDER BY earlier.finished_at DESC LIMIT 1;

-- name: leave_older_differences
-- Those that the comparison $2 has left and no verdict has ended since, and those that a conflict has left.
UPDATE differences d SET due = false FROM snapshots s LEFT JOIN snapshots last ON last.id = $2
WHERE s.id = $1 AND d.snapshot = $1 AND d.due AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash)) AND coalesce(
  (
    SELECT c.state = 'CANCELLED' OR c.diverged FROM conflicts c
    WHERE (c.node, c.rule, c.key_hash) = (s.node, s.rule, d.key_hash) AND c.closed_at > coalesce(last.created_at, '-infinity')
    ORDER BY c.id DESC LIMIT 1
  ),
  EXISTS (SELECT FROM differences old WHERE (old.snapshot, old.key_hash) = ($2, d.key_hash) AND NOT old.mended)
);

-- name: due_differences
-- With $4, also of the rows that the target lacks.
SELECT id, key FROM differences d
WHERE snapshot = $1 AND due AND (mismatch <> 0 OR $4) AND d.id > $2 AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash)) ORDER BY d.id LIMIT $3;

-- name: doubt_unsynced_rows
-- $2 are differences, and $3 the hashes by which the results of their keys are found.
UPDATE differences d SET due = mismatch = 2, disputed = true
FROM snapshots s, unnest($2::bigint[], $3::integer[]) AS asked (id, hash)
WHERE s.id = $1 AND d.id = asked.id
  AND NOT EXISTS (SELECT FROM results r WHERE r.rule = s.rule AND r.node IN (s.node, 'shore') AND key_hashes @> ARRAY[hash]);

-- name: dispute_keys
UPDATE differences SET disputed = true WHERE snapshot = $1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: dispute_rows_in_conflict
-- The shore's row that a conflict has under another key than the ship's is left to that.
UPDATE differences d SET disputed = true, due = c.rival_key_hash IS DISTINCT FROM d.key_hash FROM snapshots s, conflicts c
WHERE s.id = $1 AND d.snapshot = $1 AND d.due AND (c.node, c.rule) = (s.node, s.rule)
  AND d.key_hash IN (c.key_hash, c.rival_key_hash) AND (closed_at IS NULL OR closed_at > (s.job->>'compared_at')::timestamptz);

-- name: doubt_restored_rows
-- $2: the rule goes both ways. A one-way rule only adds the rows that its target lacks.
UPDATE differences SET due = $2 OR mismatch = 0, disputed = $2 WHERE snapshot = $1 AND due;

-- name: count_due_for_healing
SELECT count(*) FILTER (WHERE mismatch = 1 AND NOT disputed AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash))) AS deletes,
  count(*) FILTER (WHERE disputed) AS conflicts
FROM differences d WHERE snapshot = $1 AND due;

-- name: hold_back_differences
-- $2: the deletes that no captured change stands behind. $3: the conflicts.
UPDATE differences d SET due = false WHERE snapshot = $1 AND due AND CASE
  WHEN disputed THEN $3
  ELSE $2 AND mismatch = 1 AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash))
END;

-- name: postpone_deletes
UPDATE differences SET due = false WHERE snapshot = $1 AND due AND mismatch = 1 AND NOT disputed;

-- name: store_clock_name
SELECT name FROM store_clock;

-- name: tick_store_clock
UPDATE store_clock SET went_back = went_back OR ticks < $1, ticks = greatest(ticks, $1) + 1 RETURNING ticks;

-- name: accept_store_clock
UPDATE store_clock SET went_back = false;
