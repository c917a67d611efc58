-- name: shore_intake_state
-- The table has exactly one row.
SELECT moves, cursor, seq, fence, state, reason FROM shore;

-- name: shore_fence
SELECT fence FROM shore;

-- name: shore_rules
SELECT sources, staged FROM shore;

-- name: shore_renames
SELECT renames FROM shore;

-- name: set_renames
UPDATE shore SET renames = $1;

-- name: move_cursor
-- Returns no row if another worker has moved the cursor meanwhile.
UPDATE shore SET cursor = $2, moves = moves + 1 WHERE moves = $1 RETURNING true;

-- name: set_shore_state
UPDATE shore SET state = $1, reason = $2;

-- name: set_staged
UPDATE shore SET staged = $1;

-- name: set_sources
UPDATE shore SET sources = $1;

-- name: due_to_emit
SELECT assignment, assignment IN (SELECT assignment FROM emitting) AS running, v.definition->'table'->>'shore' AS source_table,
  jsonb_path_query_array(a.parents, '$.shore.links[*].table') AS parent_tables
FROM (SELECT assignment FROM due_to_emit) due JOIN assignments a ON a.id = assignment JOIN rule_versions v USING (rule, version);

-- name: unstarted_rules
-- The ship's rules that the shore should make commands for, but does not yet.
SELECT rule FROM due_to_emit WHERE node = $1 EXCEPT SELECT rule FROM emitting JOIN assignments ON id = assignment WHERE node = $1;

-- name: shore_sources
-- The source tables of the versions that the shore runs, has staged or may yet stage, and the tables that they follow.
WITH RECURSIVE read (definition) AS (
  SELECT v.definition FROM rule_versions v
  WHERE v.definition->>'direction' <> 'up' AND EXISTS (
    SELECT FROM assignments a, shore WHERE (a.rule, a.version) = (v.rule, v.version)
      AND (a.state <> 'ended' OR a.id IN (SELECT assignment FROM emitting) OR staged->'assignments' @> to_jsonb(a.id))
  )
  UNION SELECT v.definition FROM read JOIN rule_versions v ON v.rule = read.definition->'follows'->>'rule'
)
SELECT DISTINCT definition->'table'->>'shore' FROM read;

-- name: set_emitting
-- Replaces the set of running assignments. One that was already running keeps its start position.
WITH stopped AS (DELETE FROM emitting WHERE assignment NOT IN (SELECT unnest($1::bigint[])))
INSERT INTO emitting SELECT unnest($1), $2 ON CONFLICT DO NOTHING;

-- name: emitting
SELECT a.id, a.node, a.rule, a.version, md5(a.parents::text) AS parents, a.bindings, e.blocked,
  EXISTS (SELECT FROM snapshots s WHERE (s.node, s.rule) = (a.node, a.rule) AND finished_at IS NULL AND keeps) AS keeps_keys
FROM emitting e JOIN assignments a ON a.id = e.assignment ORDER BY a.rule, a.version, parents, a.id;

-- name: block_emitting
-- A null reason unblocks the assignments.
UPDATE emitting SET blocked = $2 WHERE assignment = ANY($1);

-- name: rule_intake_state
-- All ships that share a command with a loading ship get whole rows, so a ship that is away does not count as loading.
SELECT EXISTS (SELECT FROM stale WHERE rule = $1) AS has_stale, ARRAY(
  SELECT node FROM snapshots s JOIN nodes n ON n.id = s.node
  WHERE (rule, source, purpose) = ($1, 'shore', 'load') AND finished_at IS NULL AND last_seen > now() - interval '2 minutes'
) AS loading_nodes, ARRAY(
  SELECT (identity, node) FROM conflicts WHERE identity = ANY($2) AND closed_at IS NULL
  UNION SELECT (rival, node) FROM conflicts WHERE rival = ANY($2) AND closed_at IS NULL ORDER BY 1
) AS open_conflicts;

-- name: written_since_evidence
-- Of the given conflicts, those whose key the shore has written since it read its row as their evidence.
SELECT c.id FROM conflicts c WHERE c.id = ANY($1) AND c.rival IS NULL AND EXISTS (
  SELECT FROM own_writes w JOIN members m ON (m.node, m.audience) = (c.node, w.audience)
  WHERE w.key = c.identity AND w.origin <> c.node AND w.seq > c.shore_seq
);

-- name: stale_copies
SELECT key_hash, party AS filter_group, baseline FROM stale WHERE rule = $1 AND key_hash = ANY($2);

-- name: replace_stale
WITH old AS (DELETE FROM stale WHERE rule = $1 AND key_hash = $2)
INSERT INTO stale SELECT $1, $2, * FROM unnest($3::text[], $4::bytea[]);

-- name: add_to_group_totals
-- Also creates a recipient group that is new.
INSERT INTO audiences AS a VALUES ($1, $2, $3, $4, $5) ON CONFLICT (id) DO UPDATE SET last_seq = greatest(a.last_seq, $2),
  changes = a.changes + $3, outside_events = a.outside_events + $4, outside_bytes = a.outside_bytes + $5;

-- name: stored_groups
SELECT id FROM audiences WHERE id = ANY($1);

-- name: add_members
INSERT INTO members (node, assignment, audience, rule) SELECT *, $3, $4 FROM unnest($1::text[], $2::bigint[]);

-- name: count_own_changes
UPDATE members SET own = own + $3 WHERE node = $1 AND audience = $2;

-- name: add_commands
INSERT INTO commands VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14);

-- name: add_own_writes
INSERT INTO own_writes SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::text[], $4::bigint[], $5::bigint[])
ON CONFLICT (key, audience, origin) DO UPDATE SET seq = excluded.seq, committed_ms = excluded.committed_ms;

-- name: add_seen
INSERT INTO seen VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (node, epoch, rule, shore_seq) DO UPDATE SET ship_seq = greatest(seen.ship_seq, excluded.ship_seq);

-- name: compact_seen
-- Of the points before a ship's oldest unanswered command, only the latest is still needed.
WITH horizon AS (
  SELECT id, epoch, coalesce((SELECT min(seq) FROM unanswered WHERE node = id), (SELECT seq + 1 FROM shore)) AS seq
  FROM nodes WHERE id IN (SELECT node FROM seen)
), latest AS (
  SELECT node, s.epoch, rule, max(shore_seq) AS shore_seq FROM seen s JOIN horizon h ON h.id = s.node
  WHERE shore_seq < h.seq OR s.epoch < h.epoch GROUP BY node, s.epoch, rule
)
DELETE FROM seen s USING latest l WHERE (s.node, s.epoch, s.rule) = (l.node, l.epoch, l.rule) AND s.shore_seq < l.shore_seq;

-- name: seen_between
-- The points that decide `seen` for the commands from $4 to $5, starting with the last point before them.
SELECT shore_seq, ship_seq FROM seen WHERE (node, epoch, rule) = ($1, $2, $3) AND shore_seq < $5 AND shore_seq >= coalesce(
  (SELECT max(shore_seq) FROM seen WHERE (node, epoch, rule) = ($1, $2, $3) AND shore_seq < $4), 0
)
ORDER BY shore_seq;

-- name: outdated_conflicts
-- The undecided conflicts over these rows whose evidence is older than the shore's last write.
-- It starts from the keys. In a storm the planner's statistics are those of an empty table, and a join would be quadratic.
SELECT DISTINCT c.id FROM unnest($1::bytea[]) AS written (key), LATERAL (
  SELECT id FROM conflicts WHERE identity = written.key AND closed_at IS NULL
  UNION ALL SELECT id FROM conflicts WHERE rival = written.key AND closed_at IS NULL OFFSET 0
) c
WHERE EXISTS (SELECT FROM outdated_conflicts o WHERE (o.id, o.key) = (c.id, written.key) OFFSET 0) ORDER BY c.id;

-- name: follow_deliveries
-- Marks and returns the ships that have commands beyond their checkpoint, and no Delivery workflow yet.
UPDATE deliveries SET followed = true WHERE node IN (
  SELECT node FROM deliveries d WHERE NOT followed AND EXISTS (
    SELECT FROM members m JOIN audiences a ON a.id = m.audience WHERE m.node = d.node AND a.last_seq > d.checkpoint
  )
  FOR UPDATE SKIP LOCKED
)
RETURNING node;

-- name: advance_delivery
-- Moves the ship's checkpoint to just before its oldest command with no result, or else to the shore's last seq.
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
-- In the ship's recipient groups, deletes what every member's checkpoint has passed. An open conflict keeps its row's history.
WITH passed AS (
  SELECT audience, (SELECT min(checkpoint) FROM members JOIN deliveries USING (node) WHERE audience = m.audience) AS seq
  FROM members m WHERE node = $1
    AND (EXISTS (SELECT FROM commands WHERE audience = m.audience) OR EXISTS (SELECT FROM own_writes WHERE audience = m.audience))
), forgotten AS (
  DELETE FROM own_writes w USING passed p WHERE w.audience = p.audience AND w.seq <= p.seq
    AND NOT EXISTS (SELECT FROM conflicts WHERE identity = w.key AND closed_at IS NULL)
    AND NOT EXISTS (SELECT FROM conflicts WHERE rival = w.key AND closed_at IS NULL)
), no_longer_freed AS (
  DELETE FROM freed_keys k USING passed p WHERE k.audience = p.audience AND k.seq <= p.seq
    AND NOT EXISTS (SELECT FROM conflicts WHERE identity = k.key AND closed_at IS NULL)
), outlived AS (
  DELETE FROM replaced_rows r USING passed p WHERE r.audience = p.audience AND r.seq <= p.seq
    AND NOT EXISTS (SELECT FROM conflicts WHERE identity = r.key AND closed_at IS NULL)
)
DELETE FROM commands c USING passed p WHERE c.audience = p.audience AND c.page <= p.seq;

-- name: answered_parts
-- The unfinished parts that end at or before the seq which $2 has for their rule.
SELECT first_seq, changes, emitted_at FROM unfinished WHERE node = $1 AND last_seq <= ($2::jsonb->rule)::bigint;

-- name: raise_config_revision
UPDATE nodes SET governance = governance + 1 WHERE id = $1;

-- name: command_backlogs
SELECT node, rule, sum(changes)::bigint AS pending_events, sum(change_bytes)::bigint AS pending_bytes,
  sum(size_bytes)::bigint AS queue_bytes, min(oldest_time) AS oldest_business_time, max(newest_time) AS newest_business_time,
  coalesce(sum(change_bytes) FILTER (WHERE emitted_at > now() - interval '30 seconds'), 0)::bigint / 30 AS inflow,
  coalesce(max(f.ratio), sum(length(body))::float8 / sum(size_bytes)) AS ratio
FROM (
  SELECT node, rule, changes, change_bytes, size_bytes, oldest_time, newest_time, emitted_at, body FROM unsent WHERE $3
  UNION ALL
  SELECT node, rule, changes, change_bytes, size_bytes, oldest_time, newest_time, emitted_at, body FROM unfinished WHERE NOT $3
) c LEFT JOIN (SELECT node, rule, ratio FROM flows WHERE direction = 'down') f USING (node, rule)
WHERE ($1::text IS NULL OR node = $1) AND ($2::text[] IS NULL OR rule = ANY($2)) GROUP BY node, rule;

-- name: rules_with_quotas
-- The definitions of the published rules that send commands and have a quota.
SELECT definition FROM published JOIN rule_versions USING (rule, version)
WHERE definition ? 'quota' AND definition->>'direction' <> 'up';

-- name: add_expiry
INSERT INTO expiries (node, rule, version, direction, "column", cutoff, keeps_deletes, dry_run, owner, actor)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) RETURNING id;

-- name: expiry_orders
SELECT id, rule, "column", cutoff, keeps_deletes, dry_run, through FROM expiries
WHERE (node, direction) = ($1, $2) AND NOT finished ORDER BY id;

-- name: count_expiry
-- Records only the first count. A dry run, or a count of no changes, finishes the expiry.
UPDATE expiries SET through = $3, changes = $4, size_bytes = $5, finished = dry_run OR $4 = 0::bigint
WHERE (node, id) = ($1, $2) AND through IS NULL AND NOT finished RETURNING rule, version, direction, cutoff, dry_run, owner, actor;

-- name: finish_expiries
-- Finishes the expiries whose changes all have results.
UPDATE expiries e SET finished = true FROM flows f
WHERE NOT finished AND (f.node, f.rule, f.direction) = (e.node, e.rule, e.direction) AND f.through >= e.through
RETURNING e.node, e.rule;

-- name: list_expiries
SELECT e.id, e.node, e.rule, e.version, e.direction, e.cutoff, e.changes, e.size_bytes, e.owner, e.actor, e.created_at,
  is_online(n.last_seen, n.token_hash, $4) AS online,
  CASE
    WHEN e.through IS NULL AND NOT finished THEN 'counting' WHEN dry_run THEN 'counted'
    WHEN finished OR f.through >= e.through THEN 'done' ELSE 'ordered'
  END AS state
FROM expiries e JOIN nodes n ON n.id = e.node
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (e.node, e.rule, e.direction)
WHERE ($1::text IS NULL OR e.node = $1) AND ($2::text IS NULL OR e.rule = $2) AND ($3::bigint[] IS NULL OR e.id = ANY($3))
  AND ($5::bigint IS NULL OR e.id < $5)
ORDER BY e.id DESC LIMIT $6;

-- name: expirable
-- The ships that the rule is published for: the one in $1, or else all that are not revoked.
SELECT node, a.id AS assignment FROM assignments a JOIN nodes n ON n.id = a.node
WHERE wanted AND rule = $2 AND (node = $1 OR $1::text IS NULL AND NOT revoked) ORDER BY node;

-- name: drop_messages_after
-- Deletes the copies that an earlier try left behind when it did not commit.
DELETE FROM unread_letters WHERE (node, epoch, stream) = ($1, $2, $3) AND turn > $4;

-- name: keep_messages
INSERT INTO unread_letters (node, epoch, stream, turn, fingerprint, body) SELECT $1, $2, $3, $4, * FROM unnest($5::bytea[], $6::bytea[]);

-- name: forget_messages
-- Intake reads a stream's messages in the order in which they were kept, so this also deletes the earlier ones.
DELETE FROM unread_letters l USING (
  SELECT node, epoch, stream, max(id) AS id FROM unread_letters JOIN unnest($1::text[], $2::bytea[]) AS read (node, fingerprint)
  USING (node, fingerprint) GROUP BY 1, 2, 3
) last
WHERE (l.node, l.epoch, l.stream) = (last.node, last.epoch, last.stream) AND l.id <= last.id;

-- name: unread_messages
-- Only the messages of each ship's current epoch, oldest first.
SELECT l.node, l.epoch, stream, turn AS "offset", body, coalesce(settled, 0) AS settled
FROM unread_letters l JOIN nodes n ON (n.id, n.epoch) = (l.node, l.epoch)
LEFT JOIN streams s ON (s.node, s.epoch, s.name) = (l.node, l.epoch, l.stream) ORDER BY l.id;
