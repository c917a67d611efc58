-- name: add_results
INSERT INTO results
  (node, epoch, rule, assignment, origin, audience, first_seq, last_seq, key_hashes, receipts, finished_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11);

-- name: add_exception
INSERT INTO exceptions VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING;

-- name: add_spared
INSERT INTO spared VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: may_spare
SELECT ARRAY(SELECT id FROM assignments WHERE (node, rule) = ($1, $2)) AS assignments,
  ARRAY(SELECT id FROM expiries WHERE (node, rule) = ($1, $2) AND NOT dry_run AND through IS NOT NULL) AS expiries;

-- name: finish_fetches
WITH finished AS (
  UPDATE exceptions SET result = $4, reason = $5, conflict = $6
  WHERE node = $1 AND fetching = $2 AND seq <= $3 AND result IS NULL RETURNING 1
)
SELECT count(*) FROM finished;

-- name: count_in_flow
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

-- name: find_results
SELECT r.id, r.node, r.epoch, r.origin, r.assignment, r.receipts, r.finished_at, x.exceptions,
  (SELECT jsonb_object_agg(m.node, coalesce(f.through, 0)) FROM members m
   LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down')
   WHERE m.audience = r.audience AND m.node <> r.origin AND ($3::text IS NULL OR m.node = $3)
  ) AS ships, ARRAY(SELECT id FROM nodes WHERE retired) AS retired
FROM results r, LATERAL (
  SELECT jsonb_agg(jsonb_build_array(node, seq, result, reason, conflict, fate)) AS exceptions, array_agg(result) AS results
  FROM (
    SELECT node, rule, seq, result, reason, conflict, NULL::bigint AS fate FROM exceptions
    WHERE r.epoch > 0 AND (node, epoch) = (r.node, r.epoch)
    UNION ALL SELECT node, rule, seq, result, reason, conflict, NULL FROM exceptions
    WHERE r.epoch = 0 AND epoch = 0 AND ($3::text IS NULL OR node = $3)
    -- A change that was merged takes the result of what absorbed it.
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
-- A rejection can come with more than one run: those of other origins and versions overlap its own.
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

-- name: node_statuses
SELECT n.id, n.attributes, n.epoch, n.revoked, n.retired, n.fault, n.rotate, n.last_seen, n.report, n.reported_at, n.settings, n.settings_version,
  n.paused, n.governance,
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
-- A retired rule shows for as long as it has changes without a result.
SELECT DISTINCT ON (a.node, a.rule, way.direction) a.id, a.node, a.rule, a.version, a.state, way.direction,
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

-- name: running_definitions
SELECT rule, version, definition FROM rule_versions
WHERE (rule, version) IN (SELECT * FROM unnest($1::text[], $2::integer[]));
