-- name: count_kept_back_on_shore
-- Counts the shore's changes that are kept back, and so have no result yet.
SELECT rule, count(*) AS total FROM exceptions WHERE node = 'shore' AND result IS NULL GROUP BY rule;

-- name: count_follow_ups
SELECT coalesce(sum(follow_ups), 0)::bigint AS total,
  EXISTS (SELECT FROM emitting JOIN assignments ON id = assignment WHERE node = ANY($1)) AS shore_emits
FROM deliveries WHERE node = ANY($1);

-- name: first_unanswered_commands
-- Each node's first command that has no result, if its seq is $2 or less.
SELECT node, min(seq) AS seq FROM unanswered WHERE node = ANY($1) AND seq <= $2 GROUP BY node;

-- name: last_conflict_id
SELECT coalesce(max(id), 0) FROM conflicts;

-- name: busy_conflicts
-- The open conflicts up to id $2 that will move on, or get newer evidence, without a person. One that awaits a
-- person has no reason while it is being reconsidered.
SELECT node, count(*) AS total, min(id) AS first_id,
  (array_agg(concat_ws(' ', summary, failure) ORDER BY id))[1] AS first_summary
FROM conflicts
WHERE closed_at IS NULL AND node = ANY($1) AND id <= $2
  AND ((state <> 'AWAITING_MANUAL' OR reason IS NULL) AND blocked_by IS NULL OR unread OR id IN (SELECT id FROM outdated_conflicts))
GROUP BY node;

-- name: fleet_nodes
SELECT n.id, n.attributes, n.paused, n.revoked, n.retired, n.last_seen, n.token_hash IS NOT NULL AS enrolled, now() AS now,
  is_online(n.last_seen, n.token_hash, $1) AS online,
  coalesce(a.kinds, '{}') AS alert_kinds, coalesce(a.count, 0) AS alert_count, coalesce(c.count, 0) AS awaiting_conflicts
FROM nodes n
LEFT JOIN (SELECT node, array_agg(DISTINCT kind) AS kinds, count(*) FROM alerts WHERE cleared_at IS NULL GROUP BY node) a
  ON a.node = n.id
LEFT JOIN (SELECT node, count(*) FROM conflicts WHERE state = 'AWAITING_MANUAL' GROUP BY node) c ON c.node = n.id
WHERE NOT n.retired ORDER BY n.id;

-- name: most_severe_alerts
-- At most $3 active alerts of each node, and 50 of the shore. $2 lists the kinds, most severe first.
SELECT * FROM (
  SELECT kind, node, rule, message, row_number() OVER (PARTITION BY node ORDER BY array_position($2, kind), id) AS rank
  FROM alerts WHERE cleared_at IS NULL AND (node IS NULL OR node = ANY($1))
) ranked WHERE rank <= $3 OR node IS NULL AND rank <= 50 ORDER BY rank;

-- name: backlogs_of_nodes
SELECT node, direction, sum(pending)::bigint AS pending_events FROM flow_counts WHERE node = ANY($1) GROUP BY node, direction;

-- name: time_since_alert_review
SELECT now() - at FROM turns WHERE name = 'alerts';

-- name: claim_period
-- Returns a row to only one worker in each period $2, and that worker then runs the periodic task $1.
UPDATE turns t SET at = now() FROM (SELECT at FROM turns WHERE name = $1 FOR UPDATE SKIP LOCKED) last
WHERE t.name = $1 AND last.at NOT BETWEEN now() - $2::interval AND now() + interval '1 minute'
RETURNING last.at AS previous, t.at AS now;

-- name: add_samples
-- Samples each node's backlog in each direction, and its latency since the previous sample, which was at $1.
INSERT INTO samples
SELECT node, now(), direction, now() + $2::interval, pending, finished, latency_ms
FROM (SELECT node, direction, sum(pending) AS pending, sum(finished) AS finished FROM flow_counts GROUP BY 1, 2) counts
LEFT JOIN (
  SELECT node, direction, percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) AS latency_ms
  FROM flows, unnest(latencies_ms[:20]) ms WHERE revision > (SELECT revision FROM turns WHERE name = 'samples')
    AND last_applied_at > $1::timestamptz - interval '1 minute'
  GROUP BY 1, 2
) latencies USING (node, direction);

-- name: delete_expired_samples
-- Also records the last flow revision, so that the next sample takes latencies only from flows that have changed.
WITH seen AS (UPDATE turns SET revision = (SELECT coalesce(max(revision), 0) FROM flows) WHERE name = 'samples')
DELETE FROM samples WHERE kept_until < now();

-- name: node_samples
-- A new epoch starts its counts again, so a sample whose count has dropped has no rate.
SELECT at, direction, pending AS pending_events, latency_ms / 1000.0 AS latency_p95,
  CASE WHEN finished >= lag(finished) OVER way
    THEN (finished - lag(finished) OVER way) / extract(epoch FROM at - lag(at) OVER way)
  END AS changes_per_second
FROM samples WHERE node = $1 AND at > now() - $2::interval AND kept_until - at >= $3::interval
WINDOW way AS (PARTITION BY direction ORDER BY at) ORDER BY at;

-- name: ship_progress
SELECT n.id AS node, (hashtext(n.id) & 2147483647) % $3 AS shard,
  CASE WHEN EXISTS (SELECT FROM parcels p WHERE p.node = n.id AND $1 = ANY(rules))
    THEN coalesce(f.through, 0) ELSE coalesce(f.sent, 0)
  END AS received
FROM nodes n LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (n.id, $1, 'down') WHERE n.id = ANY($2);

-- name: inbox_of_rule
-- The inbox entries that may hold a rule's unprocessed changes, newest first. After $4 bytes, `body` is null.
SELECT i.node, i.epoch, f.through, CASE WHEN sum(size_bytes) OVER newest <= $4 THEN body END AS body
FROM flows f JOIN inbox i ON i.node = f.node AND stream IN ('main', $3)
WHERE (f.rule, f.direction) = ($1, 'up') AND f.sent > f.through AND ($2::text IS NULL OR f.node = $2)
WINDOW newest AS (ORDER BY i.node, stream DESC, first_turn DESC) ORDER BY i.node, stream DESC, first_turn DESC;

-- name: ships_with_possible_backlog
-- The ships that send under this rule, and have a backlog or may have one that they could not report.
SELECT DISTINCT a.node FROM assignments a JOIN rule_versions v USING (rule, version) JOIN nodes n ON n.id = a.node
LEFT JOIN flow_counts c ON (c.node, c.rule, c.direction) = (a.node, $1, 'up')
WHERE a.rule = $1 AND ($2::text IS NULL OR a.node = $2) AND v.definition->>'direction' <> 'down'
  AND (c.pending > 0 OR a.state <> 'ended' AND (
    a.state <> 'active' OR a.blocked IS NOT NULL OR n.token_hash IS NULL OR n.last_seen < now() - $3::interval
    OR n.report->'capture'->>'state' <> 'streaming'
  ));

-- name: alerts_beside_status
-- The nodes' active alerts of the kinds $3 and, if $2 is true, all of the shore's.
SELECT *, true AS active FROM alerts
WHERE cleared_at IS NULL AND (node = ANY($1) OR node IS NULL AND $2) AND (kind = ANY($3) OR node IS NULL) ORDER BY id;

-- name: claim_due_alerts
-- Each claim doubles the wait for the next, up to $1. Skips an alert that was cleared over a day ago and never tried.
UPDATE alerts SET tries = tries + 1, tell_at = now() + least($1::interval, interval '1 second' * 2 ^ least(tries, 20))
WHERE id IN (
  SELECT id FROM alerts WHERE tell_at <= now() AND (told > 0 OR tries > 0 OR coalesce(cleared_at, now()) > now() - interval '1 day')
  ORDER BY tell_at LIMIT $2 FOR UPDATE SKIP LOCKED
)
RETURNING *, cleared_at IS NULL AS active,
  CASE WHEN cleared_at IS NOT NULL THEN 'cleared' WHEN told > 0 THEN 'repeated' ELSE 'opened' END AS event;

-- name: mark_alert_notified
-- Each reminder waits twice as long as the last, up to eight times the first.
-- An alert that was sent as active ($2) and has been cleared since is due again at once.
UPDATE alerts SET told = told + 1, tries = 0,
  tell_at = CASE WHEN cleared_at IS NULL THEN now() + $3::interval * 2 ^ least(told, 3) WHEN $2 THEN now() END
WHERE id = $1;

-- name: delete_old_alerts
DELETE FROM alerts WHERE id IN (SELECT id FROM alerts WHERE cleared_at < now() - $1::interval FOR UPDATE SKIP LOCKED);

-- name: current_alert_conditions
-- Finds the conditions of the kinds in `alerting.REVIEWED_KINDS` that hold now.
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
SELECT 'silent_ship' AS kind, id AS node, NULL AS rule, NULL AS text, NULL::jsonb AS problems, 0::bigint AS rejected, last_seen AS at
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

-- name: rule_metrics
SELECT rule, direction, sum(pending)::bigint AS pending_events, coalesce(sum(applied), 0)::bigint AS applied,
  coalesce(sum(rejected), 0)::bigint AS rejected, coalesce(sum(conflicted), 0)::bigint AS conflicted,
  coalesce(sum(merged), 0)::bigint AS merged, coalesce(sum(expired), 0)::bigint AS expired,
  extract(epoch FROM max(last_applied_at))::float8 AS last_applied, max(through) AS checkpoint
FROM flow_counts LEFT JOIN flows USING (node, rule, direction) GROUP BY rule, direction;

-- name: rule_latencies
SELECT rule, direction, percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) / 1000.0::float8 AS latency_p95
FROM flows, unnest(latencies_ms[:20]) ms WHERE last_applied_at > now() - interval '5 minutes' GROUP BY rule, direction;

-- name: rule_retries
-- The failed tries of each rule's parked streams.
SELECT substr(name, length($1) + 1) AS rule, sum(retries)::bigint AS total
FROM streams WHERE starts_with(name, $1) GROUP BY name;

-- name: rule_rollouts
SELECT rule, p.version, count(*) FILTER (WHERE r.state <> 'active') AS nodes_behind
FROM published p LEFT JOIN rollouts r USING (rule) GROUP BY rule, p.version;

-- name: rule_conflicts
SELECT rule, count(*) AS total FROM conflicts WHERE closed_at IS NULL GROUP BY rule;

-- name: node_metrics
SELECT n.id, is_online(n.last_seen, n.token_hash, $1)::int AS online,
  extract(epoch FROM last_seen)::float8 AS last_seen, coalesce((report->'checkpoint')::bigint, 0) AS checkpoint,
  d.checkpoint AS delivery_checkpoint,
  coalesce((report->'retries')::bigint, 0) + (SELECT coalesce(sum(retries), 0)::bigint FROM streams WHERE node = n.id) AS retries
FROM nodes n JOIN deliveries d ON d.node = n.id WHERE NOT revoked;

-- name: node_backlogs
SELECT node, direction, sum(pending)::bigint AS pending_events FROM flow_counts GROUP BY node, direction;

-- name: alert_counts
SELECT kind, coalesce(rule, '') AS rule_label, count(*) AS total FROM alerts WHERE cleared_at IS NULL GROUP BY kind, rule;

-- name: shore_metrics
SELECT (SELECT extract(epoch FROM now() - at)::float8 FROM turns WHERE name = 'alerts') AS review_age,
  (SELECT extract(epoch FROM min(expires_at))::float8 FROM certificates) AS certificate_expiry,
  (SELECT count(*) FROM alerts WHERE tell_at IS NOT NULL AND tries > 1) AS undelivered;

-- name: renumbering_barriers
SELECT id AS node, renumbering_barrier AS barrier FROM nodes WHERE id = ANY($1) AND renumbering_barrier > 0;

-- name: raise_barriers
-- Raises the barrier of one node or of all, if it is enrolled and has ever had a rule.
UPDATE nodes SET barrier = barrier + 1
WHERE id IN (
  SELECT id FROM nodes n WHERE ($1::text IS NULL OR id = $1) AND token_hash IS NOT NULL
    AND EXISTS (SELECT FROM assignments a WHERE a.node = n.id)
  ORDER BY id FOR NO KEY UPDATE
)
RETURNING id AS node, barrier;

-- name: retire_node
-- Moves the node's delivery checkpoint past every command. $2 counts the commands that it will not get, by rule.
WITH passed AS (UPDATE deliveries SET checkpoint = 4611686018427387903 WHERE node = $1),
  parcels AS (DELETE FROM parcels WHERE node = $1),
  pieces AS (DELETE FROM pieces WHERE node = $1),
  retained AS (DELETE FROM retained_rows WHERE node = $1),
  parents AS (DELETE FROM outside_parents WHERE node = $1),
  expiries AS (UPDATE expiries SET finished = true WHERE node = $1),
  changes AS (UPDATE flows SET backlog = '{}' WHERE node = $1 AND direction = 'up'),
  commands AS (
    INSERT INTO flows AS f (node, direction, rule, expired) SELECT $1, 'down', key, value::bigint FROM jsonb_each_text($2)
    ON CONFLICT (node, rule, direction) DO UPDATE SET expired = f.expired + excluded.expired
  )
UPDATE nodes SET retired = true, paused = false, fault = NULL, recovering = NULL, report = NULL WHERE id = $1;

-- name: end_assignments
UPDATE assignments SET state = 'ended' WHERE node = $1;

-- name: node_statuses
-- With $1 null, returns every node.
SELECT n.id, n.attributes, n.epoch, n.revoked, n.retired, n.fault, n.rotate AS rotation_pending, n.last_seen,
  n.report AS heartbeat, n.reported_at, n.settings, n.settings_version, n.paused, n.governance AS config_revision,
  n.token_hash IS NOT NULL AS enrolled,
  EXISTS (
    SELECT FROM assignments a WHERE a.node = n.id AND a.state = CASE WHEN wanted THEN 'waiting' ELSE 'active' END
      AND (wanted OR NOT EXISTS (SELECT FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted))
  ) OR n.id IN (SELECT node FROM due_to_switch WHERE $1::text[] IS NULL OR node = ANY($1)) AS rules_pending,
  d.received AS commands_received, CASE WHEN n.retired THEN 0 ELSE d.checkpoint END AS delivery_checkpoint,
  is_online(n.last_seen, n.token_hash, $2) AS online,
  ARRAY(
    SELECT b.rule FROM jsonb_each_text(n.report->'barrier_seqs') b (rule, seq)
    LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (n.id, b.rule, 'up') WHERE coalesce(f.through, 0) < b.seq::bigint
      OR EXISTS (SELECT FROM fetching e WHERE (e.node, e.epoch, e.rule) = (n.id, n.epoch, b.rule) AND e.seq <= b.seq::bigint)
  ) AS short_of_barrier, now() AS now
FROM nodes n JOIN deliveries d ON d.node = n.id
WHERE $1 IS NULL OR n.id = ANY($1) ORDER BY n.id;

-- name: flow_statuses
-- A retired rule is listed for as long as it has changes without a result.
SELECT DISTINCT ON (a.node, a.rule, way.direction) a.id AS assignment, a.node, a.rule, a.version, a.state, way.direction,
  CASE way.direction WHEN 'up' THEN a.start_position ELSE e.start_position END AS start_position,
  v.definition->>'direction' = 'both' AS two_way,
  CASE way.direction WHEN 'up' THEN a.blocked ELSE e.blocked END AS blocked,
  (SELECT problems FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted) AS problems,
  greatest(0, backlog.pending) AS pending_events, coalesce(f.backlog, '{}') AS backlog,
  coalesce(f.merged, 0) AS merged, coalesce(f.expired, 0) AS expired,
  coalesce(sent.outside_events, 0) AS outside_events, coalesce(sent.outside_bytes, 0) AS outside_bytes,
  least(coalesce(f.through, 0), fetched.seq - 1) AS through, greatest(0, f.applied) AS applied, coalesce(f.rejected, 0) AS rejected,
  coalesce(f.resent, 0) AS resent, coalesce(f.conflicted, 0) AS conflicted, f.last_applied_at, f.last_rejection,
  (SELECT count(*) FROM conflicts c WHERE (c.node, c.rule) = (a.node, a.rule) AND closed_at IS NULL) AS open_conflicts,
  (SELECT percentile_disc(0.95) WITHIN GROUP (ORDER BY ms) FROM unnest(f.latencies_ms) ms) AS latency_ms,
  coalesce(main.retries, 0) + coalesce(own.retries, 0) AS retries,
  coalesce(own.last_error, main.last_error) AS last_error,
  coalesce(own.last_error_at, main.last_error_at) AS last_error_at,
  CASE WHEN own.failures > 0 THEN own.last_error WHEN main.failures > 0 THEN main.last_error END AS failure
FROM assignments a
JOIN nodes n ON n.id = a.node
JOIN rule_versions v ON (v.rule, v.version) = (a.rule, a.version)
JOIN (VALUES ('up'), ('down')) way (direction) ON v.definition->>'direction' IN (way.direction, 'both')
LEFT JOIN emitting e ON e.assignment = a.id
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (a.node, a.rule, way.direction)
LEFT JOIN (
  SELECT m.node, m.rule, sum(changes - own)::bigint AS changes,
    sum(outside_events)::bigint AS outside_events, sum(outside_bytes)::bigint AS outside_bytes
  FROM members m JOIN audiences ON id = audience WHERE m.node = ANY($1) GROUP BY m.node, m.rule
) sent ON (sent.node, sent.rule, 'down') = (a.node, a.rule, way.direction)
LEFT JOIN (SELECT node, rule, min(seq) AS seq FROM fetching WHERE epoch = 0 GROUP BY node, rule) fetched
  ON (fetched.node, fetched.rule, 'down') = (a.node, a.rule, way.direction)
LEFT JOIN streams main ON (main.node, main.epoch, main.name) = (n.id, n.epoch, 'main')
LEFT JOIN streams own ON (own.node, own.epoch, own.name) = (n.id, n.epoch, 'held:' || a.rule),
LATERAL (
  SELECT coalesce(sent.changes, (f.backlog->'captured')::bigint, 0)
    - coalesce(f.applied + f.rejected + f.conflicted + f.merged + f.expired, 0) AS pending
) backlog
WHERE a.node = ANY($1) AND (a.state <> 'ended' OR backlog.pending > 0)
ORDER BY a.node, a.rule, way.direction DESC, a.state = 'active' DESC, a.id DESC;

-- name: rule_definitions
SELECT rule, version, definition FROM rule_versions
WHERE (rule, version) IN (SELECT * FROM unnest($1::text[], $2::integer[]));

-- name: failed_loads
SELECT * FROM snapshots WHERE node = ANY($1) AND finished_at IS NULL AND purpose = 'load' AND state = 'failed' ORDER BY id;

-- name: busy_snapshots
-- For each node, one snapshot that will move on without a person, or that a change's result waits for.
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
