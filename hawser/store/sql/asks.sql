-- name: add_ask
INSERT INTO asks (snapshot, node, source, onward, body) VALUES ($1, $2, $3, $4, $5);

-- name: count_asks
WITH ended AS (DELETE FROM asks WHERE snapshot = $2 AND read AND answered)
SELECT count(*) FILTER (WHERE snapshot = $2) AS left,
  count(*) FILTER (WHERE snapshot = $2 AND number IS NULL) AS queued,
  count(*) FILTER (WHERE snapshot = $2 AND number IS NOT NULL) AS own,
  count(*) FILTER (WHERE snapshot <> $2) AS others
FROM asks WHERE (snapshot = $2 OR node = $1 AND number IS NOT NULL) AND NOT (read AND answered);

-- name: next_asks
SELECT id, source, body, nextval('ask_numbers') AS number
FROM (SELECT * FROM asks WHERE snapshot = $1 AND number IS NULL ORDER BY onward, id LIMIT $2) queued;

-- name: issue_ask
UPDATE asks SET number = $2, body = $3, issued_at = now() WHERE id = $1;

-- name: asks_for_ship
SELECT body FROM asks WHERE node = $1 AND source = 'ship' AND number > $2 ORDER BY number;

-- name: asks_for_shore
SELECT body FROM asks WHERE source = 'shore' AND number IS NOT NULL AND NOT read ORDER BY number LIMIT $1;

-- name: mark_ask_read
UPDATE asks SET read = true WHERE ($1::text IS NULL OR node = $1) AND number = $2 RETURNING snapshot, answered;

-- name: answer_ask
UPDATE asks SET answered = true WHERE node = $1 AND number = $2 AND NOT answered
RETURNING id, snapshot, body, extract(epoch FROM now() - issued_at)::float8 AS seconds;

-- name: queue_ask_again
UPDATE asks SET number = NULL, read = false, answered = false WHERE id = $1;

-- name: add_differences
INSERT INTO differences AS d (snapshot, key, mismatch, baseline, due)
SELECT $1, * FROM unnest($2::bytea[], $3::smallint[], $4::bytea[], $5::boolean[])
ON CONFLICT (snapshot, key_hash) DO UPDATE SET mismatch = excluded.mismatch, baseline = excluded.baseline, mended = false,
  columns = NULL, held = NULL, disputed = false;

-- name: describe_difference
UPDATE differences SET columns = $3, held = $4 WHERE snapshot = $1 AND key_hash = sha256($2);

-- name: list_replaced
SELECT id, assignment, key, deleted, columns, held FROM replaced_values WHERE snapshot = $1 AND id > $3 ORDER BY id LIMIT $2;

-- name: count_differing_columns
-- With $2, only of the rows that are about to be mended.
SELECT unnest(columns), count(*) FROM differences WHERE snapshot = $1 AND mismatch = 2 AND (due AND NOT disputed OR NOT $2) GROUP BY 1 ORDER BY 1;

-- name: lost_columns
-- Until a comparison of all rows has found the ends equal.
SELECT DISTINCT jsonb_array_elements_text(job->'lost') FROM snapshots s
WHERE (rule, node, purpose) = ($2, $1, 'catch_up') AND NOT EXISTS (
  SELECT FROM snapshots later WHERE (later.rule, later.node, later.state) = ($2, $1, 'done') AND later.id >= s.id
    AND later.purpose IN ('verify', 'repair', 'catch_up') AND later.job->'unmended' = '0'
);

-- name: mark_mended
UPDATE differences SET mended = true WHERE snapshot = $1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: take_due_differences
WITH taken AS (SELECT * FROM differences WHERE snapshot = $1 AND due ORDER BY id LIMIT $2),
sent AS (UPDATE differences SET due = false, held = NULL WHERE id IN (SELECT id FROM taken)),
kept AS (
  INSERT INTO replaced_values (snapshot, assignment, key, deleted, columns, held)
  SELECT $1, $3, key, mismatch = 1, columns, held FROM taken WHERE held IS NOT NULL AND NOT disputed ORDER BY id
)
SELECT key, baseline, disputed, mismatch FROM taken ORDER BY id;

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
SELECT id, key, columns, held FROM differences WHERE snapshot = $1 AND due AND mismatch = 1 AND id > $2 ORDER BY id LIMIT $3;

-- name: count_known_extras
SELECT count(*) FROM differences WHERE snapshot = $1 AND mismatch = 1 AND key_hash IN (SELECT sha256(unnest($2::bytea[])));

-- name: forget_extras
DELETE FROM differences d USING snapshots s WHERE d.snapshot = $1 AND s.id = $1 AND mismatch = 1 AND NOT EXISTS (
  SELECT FROM sought k WHERE (k.rule, k.source, k.purpose, k.node, k.key_hash) = (s.rule, s.source, s.purpose, s.node, d.key_hash)
);

-- name: count_differences
-- A conflict explains a difference for as long as it may not have been settled when the row was compared.
SELECT count(*) FILTER (WHERE mismatch = 0) AS missing, count(*) FILTER (WHERE mismatch = 1) AS extra,
  count(*) FILTER (WHERE mismatch = 2) AS different, count(*) FILTER (WHERE NOT mended) AS unmended,
  count(*) FILTER (WHERE NOT mended AND disputed.key_hash IS NULL) AS unexplained
FROM differences d LEFT JOIN (
  SELECT DISTINCT unnest(ARRAY[c.key_hash, c.rival_key_hash]) AS key_hash FROM conflicts c JOIN snapshots s USING (node, rule)
  WHERE s.id = $1 AND (closed_at IS NULL OR closed_at > coalesce((s.job->>'compared_at')::timestamptz, s.created_at) AND NOT diverged)
) disputed USING (key_hash)
WHERE snapshot = $1;

-- name: start_round
-- $2: the kinds that it mends. $3: only the sought keys. An empty one of those stands for any that the source has,
-- and in a healing for any at all.
-- $4: the columns whose values it must not replace. $5: also the rows that are in an open conflict.
-- $6: not the rows that a catch-up is to mend.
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
SELECT count(*) FILTER (WHERE mismatch = 2), count(*) FILTER (WHERE mismatch = 1) FROM differences
WHERE snapshot = $1 AND due AND NOT disputed;

-- name: list_differences
SELECT id, key, mismatch, mended FROM differences WHERE snapshot = $1 AND id > $3 ORDER BY id LIMIT $2;

-- name: seek
INSERT INTO sought AS k (rule, source, purpose, node, key, baselines)
SELECT $1, $2, $3, $4, key, array_remove(array_agg(DISTINCT baseline), NULL) FROM unnest($5::bytea[], $6::bytea[]) AS new (key, baseline)
GROUP BY key
ON CONFLICT (rule, source, purpose, node, key_hash) DO UPDATE SET baselines = k.baselines || excluded.baselines
WHERE NOT excluded.baselines <@ k.baselines;

-- name: sought_keys
SELECT key, key_hash FROM sought WHERE (rule, source, purpose, node) = ($1, $2, $3, $4) AND key_hash > $5
ORDER BY key_hash LIMIT $6;

-- name: settle_kept
-- Kept changes share the result of their row. With $6 they are the ship's, and otherwise its commands.
WITH ended AS (
  SELECT e.epoch, e.seq, c.id AS conflict,
    CASE WHEN c.id IS NOT NULL THEN 'conflicted' WHEN $4::text IS NOT NULL OR NOT d.mended THEN 'rejected' ELSE 'applied' END AS fate
  FROM exceptions e LEFT JOIN differences d ON (d.snapshot, d.key_hash) = ($1, e.fetching)
  LEFT JOIN LATERAL (
    SELECT max(id) AS id FROM conflicts c WHERE (c.node, c.rule, c.key_hash) = ($2, $3, d.key_hash)
      AND (closed_at IS NULL OR closed_at > (SELECT created_at FROM snapshots WHERE id = $1))
  ) c ON true
  WHERE (e.node, e.rule) = ($2, $3) AND e.result IS NULL AND e.reason = $5 AND (e.epoch > 0) = $6
), settled AS (
  UPDATE exceptions e SET conflict = ended.conflict,
    result = CASE fate
      WHEN 'conflicted' THEN CASE WHEN $6 THEN 'CONFLICT_RECORDED' ELSE 'COMMAND_CONFLICT_REPORTED' END
      ELSE CASE WHEN $6 THEN '' ELSE 'COMMAND_' END || upper(fate)
    END,
    reason = CASE fate WHEN 'rejected' THEN coalesce($4, 'its row could not be sent when the rule resumed') END
  FROM ended WHERE (e.node, e.epoch, e.seq) = ($2, ended.epoch, ended.seq) RETURNING e.epoch, fate, e.reason
), counts AS (
  SELECT count(*) FILTER (WHERE fate = 'applied') AS applied, count(*) FILTER (WHERE fate = 'rejected') AS rejected,
    count(*) FILTER (WHERE fate = 'conflicted') AS conflicted, max(reason) AS reason
  FROM settled WHERE epoch IN (0, (SELECT epoch FROM nodes WHERE id = $2))
)
UPDATE flows f SET applied = f.applied + c.applied, rejected = f.rejected + c.rejected,
  conflicted = f.conflicted + c.conflicted, last_rejection = coalesce(c.reason, last_rejection)
FROM counts c WHERE (node, rule, direction) = ($2, $3, CASE WHEN $6 THEN 'up' ELSE 'down' END);

-- name: settle_shores_kept
UPDATE exceptions SET result = CASE WHEN $2::text IS NULL THEN 'FORWARDED' ELSE 'REJECTED' END, reason = $2
WHERE (node, rule) = ('shore', $1) AND result IS NULL AND NOT EXISTS (
  SELECT FROM snapshots WHERE (rule, source, purpose) = ($1, 'shore', 'catch_up') AND finished_at IS NULL
);

-- name: count_shores_kept
SELECT rule, count(*) FROM exceptions WHERE node = 'shore' AND result IS NULL GROUP BY rule;

-- name: rejected_runs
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
