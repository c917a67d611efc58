-- name: chunk_requests_for_ship
SELECT body FROM asks WHERE node = $1 AND source = 'ship' AND number > $2 ORDER BY number;

-- name: latest_seen
-- For each rule that has not ended, the ship's last change that the shore's next commands will have seen.
SELECT DISTINCT ON (rule) rule, ship_seq AS seq FROM seen
WHERE node = $1 AND epoch = $2 AND rule IN (SELECT rule FROM assignments WHERE node = $1 AND state <> 'ended')
ORDER BY rule, shore_seq DESC;

-- name: signal_delivery
-- Signals the Delivery workflow, which gets such signals at most every few seconds. A signal that is already in the
-- outbox cannot replace this one, because the dispatcher may have sent it.
WITH counted AS (UPDATE deliveries SET follow_ups = follow_ups + $2, answered_at = now() WHERE node = $1 RETURNING followed)
INSERT INTO workflow_outbox (kind, signal, subject, not_before)
SELECT 'delivery', 'results_recorded', $1, now() + interval '5 seconds' FROM counted WHERE followed;

-- name: set_conflict_backlogs
-- Records in each open conflict whose barrier the ship has passed which of the ship's changes it must wait for.
-- Related rules count too: a postponed change may have overtaken the changes that open the conflict that blocks it.
UPDATE conflicts c SET backlog_seq = coalesce(($3::jsonb->rule)::bigint, 0), related_backlogs = (
  SELECT jsonb_object_agg(a.rule, $3->a.rule) FROM assignments a JOIN rule_versions v USING (rule, version)
  WHERE c.deferrals > 0 AND a.node = $1 AND a.state = 'active' AND $3 ? a.rule
    AND concat(v.target->'name'->>0, '.', v.target->'name'->>1) = ANY(c.tables[2:])
)
WHERE node = $1 AND closed_at IS NULL AND NOT arrived AND backlog_seq IS NULL AND barrier <= $2;

-- name: save_usage
INSERT INTO usage AS u VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (node, day, rule, epoch) DO UPDATE
SET up = greatest(u.up, $5), down = greatest(u.down, $6);

-- name: lock_stream
SELECT received, settled FROM streams WHERE (node, epoch, name) = ($1, $2, $3) FOR UPDATE;

-- name: store_batch
-- Adds a batch to the inbox, and advances its stream's received offset.
WITH stored AS (INSERT INTO inbox VALUES ($1, $2, $3, $4, $5, $6, $7, $8))
INSERT INTO streams (node, epoch, name, received) VALUES ($1, $2, $3, $5)
ON CONFLICT (node, epoch, name) DO UPDATE SET received = $5;

-- name: received_marks
-- For each rule, the seq of the ship's last change that the shore has stored.
SELECT rule, sent AS seq FROM flows WHERE node = $1 AND direction = 'up';

-- name: mark_overtaken
-- Records that a batch has arrived before earlier changes of a related rule.
INSERT INTO flows AS f (node, direction, rule, overtaken_assignment, overtaken_seq, freeing_seq) VALUES ($1, 'up', $2, $3, $4, $5)
ON CONFLICT (node, rule, direction) DO UPDATE SET overtaken_assignment = $3,
  overtaken_seq = greatest(f.overtaken_seq, $4), freeing_seq = greatest(f.freeing_seq, $5);

-- name: store_fragment
-- Of two fragments at one offset, the longer is kept. A whole batch that must wait is stored as one fragment, with `needs`.
INSERT INTO pieces AS p VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (node, seq, crc, "offset") DO UPDATE
SET body = excluded.body, needs = excluded.needs WHERE length(p.body) <= length(excluded.body);

-- name: fragment_ranges
SELECT "offset", length(body) AS size_bytes FROM pieces WHERE (node, seq, crc) = ($1, $2, $3) ORDER BY "offset";

-- name: pop_fragments
DELETE FROM pieces WHERE (node, seq, crc) = ($1, $2, $3) RETURNING "offset", body;

-- name: waiting_batches
SELECT seq, crc, needs FROM pieces WHERE node = $1 AND needs IS NOT NULL ORDER BY seq;

-- name: trim_and_count_fragments
-- Deletes the fragments of batches that are already in the inbox, and counts the ship's fragments as they were before.
WITH late AS (
  DELETE FROM pieces p USING flows f WHERE p.node = $1 AND (f.node, f.rule, f.direction) = ($1, p.rule, 'up') AND p.seq <= f.sent
)
SELECT count(DISTINCT seq) AS batches, coalesce(sum(length(body) + 100), 0) AS size_bytes FROM pieces WHERE node = $1;

-- name: batch_sizes
SELECT last_turn AS last_offset, size_bytes FROM inbox
WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn > $4 AND last_turn <= $5 ORDER BY first_turn LIMIT 2000;

-- name: due_streams
-- The shard's streams that have changes to apply. A retry time far ahead was set while the clock was wrong.
SELECT node, epoch, name,
  CASE WHEN retry_at BETWEEN now() AND now() + interval '1 day' THEN extract(epoch FROM retry_at - now()) ELSE 0 END::float8
    AS in_seconds
FROM streams WHERE received > settled AND (hashtext(node) & 2147483647) % $2 = $1;

-- name: stream_state
-- This is one statement, so that the parked and the overtaken rules are those of exactly these offsets.
SELECT received, settled, failures,
  ARRAY(SELECT ARRAY[assignment, seq] FROM held h WHERE (h.node, h.epoch) = ($1, $2) AND h.name <> $3) AS parked,
  ARRAY(
    SELECT ARRAY[overtaken_assignment, through, overtaken_seq, freeing_seq] FROM flows
    WHERE node = $1 AND direction = 'up' AND through < overtaken_seq
  ) AS overtaken
FROM streams WHERE (node, epoch, name) = ($1, $2, $3);

-- name: batch_bodies
SELECT first_turn AS first_offset, body FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn > $4 AND first_turn <= $5
ORDER BY first_turn;

-- name: settle_stream
UPDATE streams SET settled = $4, failures = 0, retry_at = '-infinity'
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: trim_inbox
DELETE FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3) AND last_turn <= $4;

-- name: record_failure
UPDATE streams SET failures = failures + 1, retries = retries + 1, last_error = $4, last_error_at = now(),
  retry_at = now() + $5::interval
WHERE (node, epoch, name) = ($1, $2, $3);

-- name: retry_other_streams
-- Ends the back-off of the ship's other streams that have changes to apply.
UPDATE streams SET retry_at = '-infinity' WHERE (node, epoch, name) IN (
  SELECT node, epoch, name FROM streams WHERE node = $1 AND epoch = $2 AND name <> $3 AND received > settled
  FOR UPDATE SKIP LOCKED
);

-- name: save_heartbeat
-- With $3, the stored heartbeat's notices are kept.
UPDATE nodes SET reported_at = now(), last_seen = now(), stamp = $4,
  report = CASE WHEN $3 THEN jsonb_set($2, '{capture,notices}', coalesce(report #> '{capture,notices}', '[]')) ELSE $2 END
WHERE id = $1
RETURNING rules_revision, EXISTS (SELECT FROM alerts WHERE node = $1 AND cleared_at IS NULL) AS has_alerts;

-- name: update_last_seen
UPDATE nodes SET last_seen = now() WHERE id = $1 AND report IS NOT NULL AND last_seen < now() - interval '10 seconds';

-- name: save_backlogs
INSERT INTO flows (node, direction, rule, backlog) SELECT $1, 'up', * FROM jsonb_each($2) AS b (rule, backlog)
WHERE EXISTS (SELECT FROM assignments a WHERE a.node = $1 AND a.rule = b.rule)
ON CONFLICT (node, rule, direction) DO UPDATE SET backlog = excluded.backlog;

-- name: poll_state
SELECT rules_revision, governance AS config_revision, barrier, rotate, token_hash IS NULL AS revoked, f.results, f.rejected,
  (settings->>'down_limit')::bigint AS down_limit,
  EXISTS (SELECT FROM snapshots WHERE node = $1 AND finished_at IS NULL) AS has_snapshots
FROM nodes, (
  SELECT coalesce(max(revision), 0) AS results, coalesce(sum(rejected), 0)::bigint AS rejected
  FROM flows WHERE node = $1 AND direction = 'up'
) f
WHERE id = $1;

-- name: results_since
-- The rules that have had results since revision $3. `through` stops before a change that waits for its whole row.
SELECT u.rule, least(u.through, (SELECT min(seq) - 1 FROM fetching e WHERE (e.node, e.epoch, e.rule) = ($1, $2, u.rule))) AS through,
  u.merged + coalesce(d.merged, 0) AS merged, u.expired + coalesce(d.expired, 0) AS expired
FROM flows u LEFT JOIN flows d ON (d.node, d.rule, d.direction) = (u.node, u.rule, 'down')
WHERE u.node = $1 AND u.direction = 'up' AND u.revision > $3;

-- name: latest_rejections
SELECT seq, rule, reason FROM exceptions WHERE node = $1 AND epoch = $2 AND result = 'REJECTED' ORDER BY seq DESC LIMIT $3;

-- name: acknowledge_batches
-- Deletes the batches of commands that the ship has stored completely, and advances its delivery.
WITH taken AS (
  DELETE FROM parcels p USING unnest($2::bigint[], $3::bigint[]) AS held (id, size_bytes)
  WHERE (p.node, p.id) = ($1, held.id) AND length(body) <= held.size_bytes RETURNING last_seq
)
UPDATE deliveries SET received = (SELECT max(last_seq) FROM taken), received_at = now()
WHERE node = $1 AND received < (SELECT max(last_seq) FROM taken);

-- name: allowed_skips
SELECT ARRAY(SELECT id FROM assignments WHERE (node, rule) = ($1, $2)) AS assignments,
  ARRAY(SELECT id FROM expiries WHERE (node, rule) = ($1, $2) AND NOT dry_run AND through IS NOT NULL) AS expiries;

-- name: finish_fetches
-- Stores the result of the changes that waited for a whole row, and counts them.
WITH finished AS (
  UPDATE exceptions SET result = $4, reason = $5, conflict = $6
  WHERE node = $1 AND fetching = $2 AND seq <= $3 AND result IS NULL RETURNING 1
)
SELECT count(*) FROM finished;

-- name: add_to_flows
INSERT INTO flows AS f
  (node, rule, direction, through, applied, rejected, conflicted, last_applied_at, last_rejection, latencies_ms,
   merged, expired, revision)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, nextval('result_revisions'))
ON CONFLICT (node, rule, direction) DO UPDATE SET
  through = greatest(f.through, excluded.through),
  revision = excluded.revision,
  merged = f.merged + excluded.merged,
  expired = f.expired + excluded.expired,
  applied = f.applied + excluded.applied,
  rejected = f.rejected + excluded.rejected,
  conflicted = f.conflicted + excluded.conflicted,
  last_applied_at = coalesce(excluded.last_applied_at, f.last_applied_at),
  last_rejection = coalesce(excluded.last_rejection, f.last_rejection),
  latencies_ms = (excluded.latencies_ms || f.latencies_ms)[1:200];

-- name: count_own_assignments
SELECT count(*) FROM assignments WHERE node = $1 AND id = ANY($2);
