-- name: count_differing_columns
-- `mismatch` is a Mismatch throughout: 0 missing, 1 extra, 2 different. A `due` row is to be repaired in this round.
-- With $2, this counts only the rows that are about to be repaired.
SELECT unnest(columns) AS name, count(*) AS row_count FROM differences
WHERE snapshot = $1 AND mismatch = 2 AND (due AND NOT disputed OR NOT $2) GROUP BY 1 ORDER BY 1;

-- name: dispute_differences
-- For a resend or a catch-up: marks the rows that may hold a write that the source has not seen. Each becomes a conflict.
-- $2: the rule goes both ways. $3: the columns in which the source may lack the target's values.
UPDATE differences d SET disputed = true FROM snapshots s WHERE s.id = $1 AND d.snapshot = $1 AND d.due AND CASE
  WHEN d.mismatch = 2 AND coalesce(d.columns, $3::text[]) && $3 THEN true
  -- The target has kept a change of its own to the key. An empty key stands for any.
  WHEN s.purpose = 'catch_up' THEN EXISTS (
    SELECT FROM snapshots other JOIN sought k USING (rule, source, purpose)
    WHERE (other.node, rule, purpose) = (s.node, s.rule, 'catch_up') AND source <> s.source
      AND other.finished_at IS NULL AND k.node IN (s.node, '') AND k.key_hash IN (d.key_hash, sha256('\x90'))
  )
  -- The target no longer has a row that a rejected change was made on. A one-way rule may replace a missing row.
  ELSE (
    SELECT CASE WHEN count(expected) = 0 THEN $2 AND d.baseline IS NOT NULL
      ELSE ($2 OR d.baseline IS NOT NULL) AND NOT bool_or(expected = coalesce(d.baseline, '')) END
    FROM sought k, unnest(k.baselines) AS expected
    WHERE (k.rule, k.source, k.purpose, k.key_hash) = (s.rule, s.source, s.purpose, d.key_hash) AND k.node IN (s.node, '')
  )
END;

-- name: due_deletes
SELECT id, key, columns, held AS target_values FROM differences
WHERE snapshot = $1 AND due AND mismatch = 1 AND id > $2 ORDER BY id LIMIT $3;

-- name: mark_due
-- Marks the differences that the next round repairs. $2: the kinds of mismatch to repair.
-- $3: only the sought keys. An empty key stands for any that the source has, and in a healing for any at all.
-- $4: the columns whose values must not be replaced. $5: also the rows that are in an open conflict.
-- $6: not the rows that a catch-up is to repair.
WITH s AS (SELECT * FROM snapshots WHERE id = $1), keys AS (
  SELECT key_hash FROM sought k, s WHERE (k.rule, k.source, k.purpose) = (s.rule, s.source, s.purpose) AND k.node IN (s.node, '')
)
UPDATE differences d SET due = true FROM s
WHERE snapshot = $1 AND NOT mended AND mismatch = ANY($2::smallint[])
  AND (NOT $3 OR EXISTS (SELECT FROM keys WHERE key_hash = d.key_hash)
    OR (mismatch <> 1 OR s.job->>'healing' IS NOT NULL) AND sha256('\x90') IN (SELECT * FROM keys))
  AND (mismatch <> 2 OR NOT coalesce(columns, $4::text[]) && $4)
  AND NOT ($6 AND EXISTS (
    SELECT FROM sought k WHERE (k.rule, k.purpose, k.key_hash) = (s.rule, 'catch_up', d.key_hash) AND k.node IN (s.node, '')
      AND k.source IN (SELECT source FROM snapshots WHERE (node, rule, purpose) = (s.node, s.rule, 'catch_up') AND finished_at IS NULL)
  ))
  AND ($5 OR NOT EXISTS (
    SELECT FROM conflicts c WHERE (c.node, c.rule, c.key_hash) = (s.node, s.rule, d.key_hash)
      AND (closed_at IS NULL OR closed_at > coalesce((s.job->>'compared_at')::timestamptz, s.created_at))
  ));

-- name: count_due
SELECT count(*) FILTER (WHERE mismatch = 2) AS replaced, count(*) FILTER (WHERE mismatch = 1) AS deleted FROM differences
WHERE snapshot = $1 AND due AND NOT disputed;

-- name: add_sought_keys
-- Adds keys for a catch-up or a resend to repair, each with the digests of the rows that the target is expected to have.
INSERT INTO sought AS k (rule, source, purpose, node, key, baselines)
SELECT $1, $2, $3, $4, key, array_remove(array_agg(DISTINCT baseline), NULL) FROM unnest($5::bytea[], $6::bytea[]) AS new (key, baseline)
GROUP BY key
ON CONFLICT (rule, source, purpose, node, key_hash) DO UPDATE SET baselines = k.baselines || excluded.baselines
WHERE NOT excluded.baselines <@ k.baselines;

-- name: rejected_runs
-- The next runs of results that have rejected changes. Epoch 0 stands for the shore's changes.
SELECT r.id, r.epoch, r.assignment, r.receipts, array_agg(e.node) AS nodes, array_agg(e.seq) AS seqs
FROM exceptions e JOIN results r ON r.rule = e.rule AND r.epoch = e.epoch AND e.seq BETWEEN r.first_seq AND r.last_seq
  AND r.node = CASE WHEN e.epoch = 0 THEN 'shore' ELSE e.node END
WHERE e.result IN ('REJECTED', 'COMMAND_REJECTED') AND e.rule = $2 AND r.id > $1 AND ($4 OR NOT resent)
  AND ($3::text IS NULL OR e.node IN ($3, 'shore'))
GROUP BY r.id ORDER BY r.id LIMIT 50;

-- name: mark_resent
WITH marked AS (
  UPDATE exceptions SET resent = true
  WHERE (node, epoch, seq) IN (SELECT * FROM unnest($2::text[], $3::integer[], $4::bigint[])) AND NOT resent
  RETURNING node, CASE WHEN epoch = 0 THEN 'down' ELSE 'up' END AS direction
)
UPDATE flows f SET resent = least(rejected, resent + m.count) FROM (SELECT node, direction, count(*) FROM marked GROUP BY 1, 2) m
WHERE (f.node, f.rule, f.direction) = (m.node, $1, m.direction);

-- name: has_shore_rejections
SELECT EXISTS (SELECT FROM exceptions WHERE (rule, node) = ($1, 'shore') AND result = 'REJECTED' AND NOT resent);

-- name: shore_targets
-- One assignment of each version of a ship-to-shore rule whose table is among $1.
SELECT DISTINCT ON (rule, version) a.id FROM rule_versions v JOIN assignments a USING (rule, version)
WHERE v.definition->>'direction' = 'up' AND lower(v.definition->'table'->>'shore') = ANY($1) AND a.state <> 'ended';

-- name: add_target_edits
-- Adds the keys, and deletes all but the latest $3 of the earlier ones.
WITH old AS (DELETE FROM target_edits WHERE id <= (SELECT max(id) FROM target_edits) - $3)
INSERT INTO target_edits (rule, key_hash) SELECT $1, sha256(unnest($2::bytea[])) ON CONFLICT DO NOTHING;

-- name: target_edits
-- The positions in $2, from 1, of the keys that the application has written on the shore. An empty key stands for any.
SELECT number FROM unnest($2::bytea[]) WITH ORDINALITY AS asked (key, number)
WHERE EXISTS (SELECT FROM target_edits WHERE rule = $1 AND key_hash IN (sha256(key), sha256('\x90'))) ORDER BY number;

-- name: enrolled_nodes
SELECT id FROM nodes WHERE NOT retired AND epoch > 0 ORDER BY id;

-- name: rules_with_healing
-- The rules for which a healing with the cause $2 has been started.
SELECT DISTINCT rule FROM snapshots
WHERE rule IN (SELECT rule FROM assignments WHERE node = $1) AND node = $1 AND purpose = 'catch_up' AND job->'healing'->>'cause' = $2;

-- name: rules_that_have_run
SELECT DISTINCT rule FROM assignments WHERE node = $1 AND start_position IS NOT NULL;

-- name: count_recent_probes
SELECT count(*) FROM snapshots
WHERE (rule, node, purpose) = ($2, $1, 'verify') AND job->>'healing' IS NOT NULL AND created_at > now() - interval '1 day';

-- name: last_whole_comparison
-- The last comparison of all the rule's rows that had finished when the snapshot $1 was made.
SELECT earlier.id FROM snapshots s JOIN whole_comparisons earlier USING (node, rule)
WHERE s.id = $1 AND earlier.finished_at <= s.created_at ORDER BY earlier.finished_at DESC LIMIT 1;

-- name: skip_older_differences
-- Skips the differences that the comparison $2 left and that no verdict has ended since, and those that a conflict left.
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
-- Leaves out the keys that the snapshot was given. Only with $4 does it include the rows that the target lacks.
SELECT id, key FROM differences d
WHERE snapshot = $1 AND due AND (mismatch <> 0 OR $4) AND d.id > $2 AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash)) ORDER BY d.id LIMIT $3;

-- name: dispute_unsynced_rows
-- Of the differences $2 whose key has no result, disputes those in rows that both ends have, and skips the others.
-- $3 has the hashes by which the results of their keys are found.
UPDATE differences d SET due = mismatch = 2, disputed = true
FROM snapshots s, unnest($2::bigint[], $3::integer[]) AS asked (id, hash)
WHERE s.id = $1 AND d.id = asked.id
  AND NOT EXISTS (SELECT FROM results r WHERE r.rule = s.rule AND r.node IN (s.node, 'shore') AND key_hashes @> ARRAY[hash]);

-- name: dispute_rows_in_conflict
-- If a conflict has the shore's row under another key than the ship's, that row is skipped and left to the conflict.
UPDATE differences d SET disputed = true, due = c.rival_key_hash IS DISTINCT FROM d.key_hash FROM snapshots s, conflicts c
WHERE s.id = $1 AND d.snapshot = $1 AND d.due AND (c.node, c.rule) = (s.node, s.rule)
  AND d.key_hash IN (c.key_hash, c.rival_key_hash) AND (closed_at IS NULL OR closed_at > (s.job->>'compared_at')::timestamptz);

-- name: dispute_restored_rows
-- A two-way rule ($2) disputes every difference. A one-way rule only adds the rows that its target lacks.
UPDATE differences SET due = $2 OR mismatch = 0, disputed = $2 WHERE snapshot = $1 AND due;

-- name: count_due_for_healing
-- Counts the deletes that no captured change accounts for, and the rows that would become conflicts.
SELECT count(*) FILTER (WHERE mismatch = 1 AND NOT disputed AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash))) AS deletes,
  count(*) FILTER (WHERE disputed) AS conflicts
FROM differences d WHERE snapshot = $1 AND due;

-- name: skip_differences
-- Skips, with $2, the deletes that no captured change accounts for, and with $3, the rows that would become conflicts.
UPDATE differences d SET due = false WHERE snapshot = $1 AND due AND CASE
  WHEN disputed THEN $3
  ELSE $2 AND mismatch = 1 AND NOT EXISTS (SELECT FROM given_keys k WHERE (k.snapshot, k.key_hash) = ($1, d.key_hash))
END;

-- name: postpone_deletes
UPDATE differences SET due = false WHERE snapshot = $1 AND due AND mismatch = 1 AND NOT disputed;

-- name: store_clock_name
SELECT name FROM store_clock;

-- name: tick_store_clock
-- $1 is MySQL's copy of the count. If that is ahead, PostgreSQL has been restored.
UPDATE store_clock SET went_back = went_back OR ticks < $1, ticks = greatest(ticks, $1) + 1 RETURNING ticks;

-- name: catch_ups_without_new_keys
-- The unfinished catch-ups that are not yet marked as having new keys. With no node, only those of halted rules.
SELECT * FROM snapshots WHERE (rule, source, purpose) = ($2, $3, 'catch_up') AND finished_at IS NULL
  AND (node = $1 OR $1 IS NULL AND job->>'probes_for' IS NOT NULL) AND job->>'has_new_keys' IS DISTINCT FROM 'true'
ORDER BY id;

-- name: last_automatic_verification
SELECT max(created_at) FROM snapshots WHERE (node, rule, purpose, actor) = ($1, $2, 'verify', $3);

-- name: add_outside_parents
INSERT INTO outside_parents (node, rule, identity, key) SELECT $1, * FROM unnest($2::text[], $3::bytea[], $4::bytea[])
ON CONFLICT DO NOTHING;

-- name: outside_parents
-- Up to $2 rows after the id $1, each with the assignment of its rule that the ship runs, or null.
SELECT p.id, p.node, (
  SELECT a.id FROM assignments a WHERE (a.node, a.rule) = (p.node, p.rule) AND a.state <> 'ended'
  ORDER BY a.state = 'active' DESC, a.id DESC LIMIT 1
) AS assignment, p.identity, p.key
FROM outside_parents p WHERE p.id > $1 ORDER BY p.id LIMIT $2;

-- name: forget_outside_parents
DELETE FROM outside_parents WHERE id = ANY($1);
