-- name: add_replaced_rows
INSERT INTO replaced_rows SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::text[], $5::bytea[], $6::bytea[]);

-- name: open_conflict
-- It joins the set of its node and rule if at least $18 of their conflicts are open and wait for no person.
INSERT INTO conflicts (
  node, rule, identity, key, key_text, spellings, tables, supersedes, since, barrier, deferrals, assignment, states,
  evidence, summary, overdue, key_hash, shore_seq, rival, rival_key_hash, two_records, unread, ship_seq, due, joined_set
)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $19, $20, $21, $22, $23, $24, true, EXISTS (
  SELECT FROM conflicts WHERE node = $1 AND rule = $2 AND closed_at IS NULL AND state <> 'AWAITING_MANUAL' OFFSET $18::integer - 1
))
RETURNING id;

-- name: save_conflict
-- A conflict that only waits for the ship to answer its verdict is not due for a step.
UPDATE conflicts SET assignment = $2, states = $3, revision = $4, evidence = $5, summary = $6, blocked_by = $7,
  verdict = $8, taken = $9, decided_by = $10, reason = $11, sent = $12, overdue = $13, diverged = $14,
  closed_at = CASE WHEN $15 THEN coalesce(closed_at, now()) END, shore_seq = $16, rival = $17, rival_key_hash = $18,
  two_records = $19, unread = $20, ship_seq = $21, due = $15 OR NOT $12,
  entered_at = entered_at || (
    SELECT coalesce(jsonb_object_agg(entered, clock_timestamp()), '{}') FROM unnest(($3::text[])[cardinality(states) + 1:]) entered
  )
WHERE id = $1;

-- name: set_conflict_failure
-- Takes the conflict out of its set, and returns whether it was in one.
UPDATE conflicts c SET failure = $2, failing_since = coalesce(c.failing_since, now()), joined_set = false
FROM conflicts before WHERE c.id = $1 AND before.id = $1 RETURNING before.in_set;

-- name: clear_conflict_failure
UPDATE conflicts SET failure = NULL, failing_since = NULL WHERE id = $1;

-- name: conflicts_by_id
SELECT c.id, node, n.epoch, assignment, identity, key, since, opened_at, states, entered_at, c.revision, evidence, verdict, arrived,
  deferrals, blocked_by, sent, reason, decided_by, overdue, diverged, failure, in_set
FROM conflicts c JOIN nodes n ON n.id = c.node WHERE c.id = ANY($1) ORDER BY c.id;

-- name: due_in_set
-- Intake marks no conflict as due, since it does not hold the node's lock. One that it has outdated is read again before
-- it is decided, so only a blocked one, which nothing else would look at, is listed for that.
SELECT id, state, sent AS applied_on_shore, closed_at IS NULL AS is_open FROM conflicts c
WHERE node = $1 AND rule = $2 AND in_set AND (due OR closed_at IS NULL) AND (
  due OR state <> 'DETECTED' AND NOT sent
  OR state = 'DETECTED' AND (unread OR blocked_by IS NOT NULL AND EXISTS (SELECT FROM outdated_conflicts o WHERE o.id = c.id))
)
ORDER BY id LIMIT $3;

-- name: count_open_in_set
SELECT state, count(*) AS conflicts FROM conflicts WHERE node = $1 AND rule = $2 AND in_set AND closed_at IS NULL GROUP BY state ORDER BY state;

-- name: oldest_not_overdue_in_set
SELECT id FROM conflicts WHERE node = $1 AND rule = $2 AND in_set AND closed_at IS NULL AND NOT overdue ORDER BY since, id LIMIT 1;

-- name: recheck_set
-- Marks as due those that may go on, and those that have become overdue.
UPDATE conflicts SET due = true WHERE node = $1 AND rule = $2 AND in_set AND closed_at IS NULL
  AND (state = 'DETECTED' AND arrived AND blocked_by IS NULL OR NOT overdue AND since <= $3)
RETURNING id;

-- name: clear_due
UPDATE conflicts SET due = false WHERE id = ANY($1) AND due;

-- name: lock_node_of_conflict
SELECT FROM nodes WHERE id = (SELECT node FROM conflicts WHERE id = $1) FOR NO KEY UPDATE;

-- name: latest_conflict
SELECT max(id) FROM conflicts WHERE identity = $2 AND node = $1;

-- name: conflict_of_rival
-- The open conflict over a unique key in which the shore's row has this key.
SELECT min(id) FROM conflicts WHERE rival = $2 AND node = $1 AND closed_at IS NULL;

-- name: outdated_among
-- Those whose key the shore has written since their evidence was read.
SELECT DISTINCT id FROM outdated_conflicts WHERE id = ANY($1);

-- name: open_conflicts_of
SELECT id FROM conflicts WHERE node = $1 AND closed_at IS NULL ORDER BY id;

-- name: rules_in_conflict
SELECT DISTINCT rule FROM conflicts WHERE node = $1 AND closed_at IS NULL;

-- name: keys_in_conflict
SELECT identity FROM conflicts WHERE node = $1 AND identity = ANY($2) AND closed_at IS NULL;

-- name: last_writes
-- The shore's last write to each key, among those that the node gets a command for.
SELECT DISTINCT ON (key) key, seq, origin, committed_ms FROM own_writes w
WHERE key = ANY($2) AND origin <> $1 AND EXISTS (SELECT FROM members m WHERE (m.node, m.audience) = ($1, w.audience))
ORDER BY key, seq DESC;

-- name: add_retained_rows
INSERT INTO retained_rows SELECT $1, unnest($2::bytea[]) ON CONFLICT DO NOTHING;

-- name: has_retained_row
SELECT EXISTS (SELECT FROM retained_rows WHERE node = $1 AND identity = ANY($2));

-- name: has_unanswered_write
-- Whether the shore has written one of the keys, and the node has not answered that command yet.
SELECT EXISTS (
  SELECT FROM own_writes w JOIN members m ON (m.node, m.audience) = ($1, w.audience) JOIN assignments a ON a.id = m.assignment
  LEFT JOIN flows f ON (f.node, f.rule, f.direction) = ($1, a.rule, 'down')
  WHERE w.key = ANY($2) AND w.origin <> $1 AND w.seq > coalesce(f.through, 0)
);

-- name: replaced_rows
-- The rows that the shore's writes replaced, near each write that the ship had seen. The ancestor is usually the first after it.
WITH own AS NOT MATERIALIZED (
  SELECT r.seq, m.assignment, r.body FROM replaced_rows r JOIN members m ON (m.node, m.audience) = ($1, r.audience)
  WHERE r.key = $2 AND r.origin <> $1 AND r.seq <= $3 AND r.body IS NOT NULL
)
SELECT DISTINCT seq, assignment, body FROM unnest($4::bigint[]) AS edits (seen), LATERAL (
  (SELECT * FROM own WHERE seq > seen ORDER BY seq LIMIT $5) UNION ALL (SELECT * FROM own WHERE seq <= seen ORDER BY seq DESC LIMIT $5)
) near ORDER BY seq;

-- name: changed_since
-- Which columns the shore's writes to the key have changed, after the one that the ship had seen.
SELECT m.assignment, r.changed, min(r.seq) AS first_seq, max(r.seq) AS last_seq
FROM replaced_rows r JOIN members m ON (m.node, m.audience) = ($1, r.audience)
WHERE r.key = $2 AND r.origin <> $1 AND r.seq <= $3 AND r.seq > $4 GROUP BY 1, 2 ORDER BY 3;

-- name: unfilled_columns
-- The new columns whose load had not finished at that time.
SELECT DISTINCT jsonb_array_elements_text(job->'added') FROM snapshots
WHERE (rule, node) = ($2, $1) AND (finished_at IS NULL OR finished_at >= $3);

-- name: answered_through
SELECT rule, through FROM flows WHERE node = $1 AND direction = 'down';

-- name: collided_rules
-- The rules for which `has_collision` may hold.
SELECT rule FROM conflicts WHERE node = $1 AND closed_at IS NULL AND two_records
UNION SELECT rule FROM conflicts WHERE node = $1 AND ship_seq > $2 AND two_records
UNION SELECT c.rule FROM snapshots s JOIN conflicts c USING (node)
WHERE (node, source, purpose) = ($1, 'ship', 'catch_up') AND finished_at IS NULL AND two_records AND closed_at >= s.created_at
UNION SELECT rule FROM flows WHERE node = $1 AND direction = 'up' AND rejected > resent
UNION SELECT rule FROM snapshots WHERE node = $1 AND finished_at IS NULL AND purpose = 'catch_up' AND source = 'ship';

-- name: has_collision
-- Whether each end has a record of its own under one of the keys, as the ship's changes from seq $4 on would meet it.
-- An insert is rejected if its key is that of another ship's row.
-- A catch-up sends rows that were written before a verdict under numbers that come after it.
WITH catch_ups AS (SELECT created_at FROM snapshots WHERE (node, source, purpose) = ($1, 'ship', 'catch_up') AND finished_at IS NULL)
SELECT EXISTS (SELECT FROM conflicts WHERE node = $1 AND identity = ANY($2) AND two_records AND (
    closed_at IS NULL OR ship_seq > $4 OR $4 IS NOT NULL AND closed_at >= (SELECT min(created_at) FROM catch_ups)
  ))
  OR EXISTS (SELECT FROM exceptions WHERE node = $1 AND result = 'REJECTED' AND fetching = ANY($3) AND NOT resent);

-- name: kept_keys
-- The places, from 1, of the keys whose change waits for a catch-up from the ship. With $4, also those that it may have written in a gap.
SELECT number FROM unnest($2::text[], $3::bytea[]) WITH ORDINALITY AS asked (rule, key, number) WHERE EXISTS (
  SELECT FROM exceptions e WHERE (e.node, e.fetching, e.rule) = ($1, sha256(key), asked.rule) AND result IS NULL AND epoch > 0
) OR $4 AND rule IN (
  SELECT rule FROM snapshots WHERE (node, source, purpose) = ($1, 'ship', 'catch_up') AND finished_at IS NULL AND job->>'healing' IS NOT NULL
) ORDER BY number;

-- name: lost_parent
-- A conflict of two records, closed since the time $3 or the ship's seq $5, that may not have left the record of the end $4
-- under its key. A row with values of both is neither's. An expired verdict counts too, since the shore may have applied it.
-- A row that a catch-up of its rule $6 brings may be as old as that catch-up.
WITH written AS (
  SELECT least($3, min(created_at)) AS at FROM snapshots
  WHERE (rule, node, source, purpose) = ($6, $1, $4, 'catch_up') AND (finished_at IS NULL OR finished_at >= $3)
)
SELECT min(id) FROM conflicts lost
WHERE node = $1 AND identity = ANY($2) AND two_records AND EXISTS (
    SELECT FROM conflicts c WHERE (c.node, c.identity) = ($1, lost.identity) AND c.id >= lost.id AND c.two_records
      AND (c.closed_at >= (SELECT at FROM written) OR c.ship_seq > $5)
  )
  AND (state = 'CANCELLED' OR taken NOT IN ($4, 'equal') AND (taken, $4) <> ('both', 'shore') AND (rival IS NULL OR taken <> 'merged'))
  AND NOT EXISTS (SELECT FROM conflicts c WHERE (c.node, c.identity) = ($1, lost.identity) AND c.closed_at IS NULL);

-- name: taken_in
SELECT taken FROM conflicts WHERE id = $1;

-- name: postponed_near
-- The node's undecided conflicts that a row of the table $2 may have postponed.
SELECT id FROM conflicts WHERE node = $1 AND closed_at IS NULL AND deferrals > 0 AND verdict IS NULL AND $2 = ANY(tables);

-- name: related_conflict
-- An open conflict that the conflict $3 may wait for, so none that waits for it in turn. With $6, only those over these keys count.
-- Otherwise, of two that both wait for related ones, the older goes first, and $5 counts those of the same table.
WITH RECURSIVE behind AS (SELECT $3::bigint AS id UNION SELECT c.id FROM conflicts c JOIN behind ON c.blocked_by = behind.id)
SELECT min(id) FROM conflicts
WHERE node = $1 AND closed_at IS NULL AND identity <> $2 AND ($3 IS NULL OR id NOT IN (SELECT id FROM behind))
  AND CASE
    WHEN $6::bytea[] IS NOT NULL THEN identity = ANY($6) OR rival = ANY($6)
    WHEN deferrals > 0 AND id > $3 THEN false
    WHEN tables[1] = ($4::text[])[1] THEN $5
    ELSE tables[1] = ANY($4[2:]) OR $4[1] = ANY(tables[2:])
  END;

-- name: unblock_conflicts
UPDATE conflicts SET blocked_by = NULL, due = true WHERE blocked_by = $1 RETURNING id;

-- name: clear_diverged
-- A confirmed verdict has made the ends equal, also for the earlier conflicts over this key.
UPDATE conflicts SET diverged = false WHERE identity = $2 AND node = $1 AND id < $3 AND diverged;

-- name: count_overdue_conflicts
SELECT count(*) AS conflicts, min(id) AS oldest FROM conflicts WHERE node = $1 AND rule = $2 AND closed_at IS NULL AND overdue;

-- name: set_renumbering_barrier
UPDATE nodes SET renumbering_barrier = $2 WHERE id = $1;

-- name: raise_barrier
UPDATE nodes SET barrier = barrier + 1 WHERE id = $1 RETURNING barrier;

-- name: mark_backlogs_arrived
-- Marks the conflicts whose backlogs, also those of related rules, have their results. Returns those that waited for that.
WITH marked AS (
UPDATE conflicts c SET arrived = true, due = due OR state = 'DETECTED' WHERE node = $1 AND closed_at IS NULL AND NOT arrived
  AND backlog_seq <= coalesce((SELECT through FROM flows f WHERE (f.node, f.rule, f.direction) = ($1, c.rule, 'up')), 0)
  AND NOT EXISTS (
    SELECT FROM jsonb_each(related_backlogs) b LEFT JOIN flows f ON (f.node, f.rule, f.direction) = ($1, b.key, 'up')
    WHERE b.value::bigint > coalesce(f.through, 0)
  )
RETURNING c.id, c.state
)
SELECT id FROM marked WHERE state = 'DETECTED';

-- name: forget_backlogs
-- After a new epoch, no conflict waits for the old backlog, and the ship's old seqs mean nothing.
UPDATE conflicts SET arrived = true, ship_seq = NULL WHERE node = $1 AND (closed_at IS NULL OR two_records);

-- name: list_conflicts
SELECT c.id, c.rule, a.version AS rule_version, c.node, key_text AS key, c.state, states, revision, supersedes,
  (SELECT id FROM conflicts WHERE supersedes = c.id) AS superseded_by,
  concat_ws(' ', summary, CASE WHEN closed_at IS NULL THEN failure END) AS summary, overdue, diverged, opened_at,
  CASE WHEN in_set THEN 'conflict_set/' || c.node || '/' || c.rule ELSE 'conflict/' || c.id END AS workflow,
  closed_at, taken, decided_by, CASE WHEN decided_by IS NOT NULL THEN reason END AS reason
FROM conflicts c JOIN assignments a ON a.id = c.assignment
WHERE ($1::bigint[] IS NULL OR c.id = ANY($1)) AND ($2::text IS NULL OR c.node = $2) AND ($3::text IS NULL OR c.rule = $3)
  AND ($4::text IS NULL OR c.state = $4) AND ($5::bytea IS NULL OR $5 = ANY(spellings))
  AND ($6::bigint IS NULL OR c.id < $6) AND ($8::boolean IS NULL OR (closed_at IS NULL) = $8)
ORDER BY c.id DESC LIMIT $7;

-- name: undecided_conflicts
-- Sorted by node, which is the order in which nodes are locked.
SELECT id FROM conflicts
WHERE closed_at IS NULL AND state IN ('DETECTED', 'AWAITING_MANUAL')
  AND ($1::text IS NULL OR node = $1) AND ($2::text IS NULL OR rule = $2) AND $4::bigint[] IS NULL OR id = ANY($4)
ORDER BY node, id LIMIT $3;

-- name: add_freed_keys
INSERT INTO freed_keys (key, seq, digest, moved, statement, origin, audience)
SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::boolean[], $5::text[], $6::text[], $7::bigint[]);

-- name: take_freed_keys
-- Pairs each freed key with the first row that takes it. A row that only enters a filter may be the one that had left it.
UPDATE freed_keys f SET reused_by = first.origin,
  reused_seq = CASE WHEN first.digest = f.digest OR first.statement = f.statement THEN 0 ELSE first.seq END
FROM (
  SELECT DISTINCT ON (old.key, old.seq) old.seq AS freed_seq, new.*
  FROM unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::boolean[], $5::text[], $6::text[], $7::bigint[])
    AS new (key, seq, digest, moved, statement, origin, audience)
  JOIN freed_keys old ON old.key = new.key AND old.seq < new.seq AND old.reused_seq IS NULL AND NOT (old.moved AND new.moved)
  ORDER BY old.key, old.seq, new.seq
) first WHERE (f.key, f.seq) = (first.key, first.freed_seq);

-- name: rules_with_freed_keys
SELECT DISTINCT rule FROM members m WHERE node = $1 AND EXISTS (SELECT FROM freed_keys WHERE audience = m.audience);

-- name: freed_keys
-- A node knows the rows that it has itself deleted or inserted. A row that has only left a filter has not freed its key.
SELECT key, reused_seq
FROM freed_keys f JOIN members m ON (m.node, m.audience) = ($1, f.audience)
WHERE key = ANY($2) AND origin <> $1 AND reused_by IS DISTINCT FROM $1 AND (reused_seq > 0 OR reused_seq IS NULL AND NOT moved);
