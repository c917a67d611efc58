-- The queries on the ship's SQLite file. queries.py declares each one's parameters and rows; migrations/ has the tables.
-- Some tables and columns keep the names of a released format, so each section says what its tables hold.


-- State records (table `facts`) and assignments.

-- name: get_record
SELECT body FROM facts WHERE name = ?;

-- name: put_record
INSERT OR REPLACE INTO facts (name, body) VALUES (?, ?);

-- name: get_assignment
SELECT body FROM assignments WHERE id = ?;

-- name: insert_assignment
INSERT OR IGNORE INTO assignments (id, body) VALUES (?, ?);

-- name: last_assignment_id
SELECT coalesce(max(id), 0) FROM assignments;

-- name: latest_assignment_of_each_rule
SELECT max(id) FROM assignments GROUP BY json_extract(body, '$.rule.name');

-- name: table_names
SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%';


-- The outbox. Each row is a part: the changes of one rule version in one page. A page is named by its last seq.

-- name: insert_part
INSERT INTO outbox (
  rule, assignment, page, opens, queue_offset, queue_bytes, first_seq, last_seq, size_bytes, changes, change_bytes,
  last_freeing_seq, light, oldest_time, newest_time, body
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: insert_part_format
INSERT INTO outbox_formats (last_seq, format) VALUES (?, ?);

-- name: parts_after
SELECT page, last_seq, opens AS previous_boundary, light, assignment, size_bytes FROM outbox
WHERE rule = ? AND last_seq > ? AND page <= ? ORDER BY last_seq;

-- name: next_part
SELECT page, last_seq, opens AS previous_boundary, light, assignment, size_bytes FROM outbox
WHERE rule = ? AND last_seq > ? ORDER BY last_seq LIMIT 1;

-- name: part_body
-- Release 0.1.0 wrote format 1, and no row in outbox_formats.
SELECT coalesce(format, 1) AS format, body FROM outbox LEFT JOIN outbox_formats USING (last_seq) WHERE last_seq = ?;

-- name: next_parts_to_encode
-- For each rule, the first part that is not yet in an encoded batch, unless it is beyond the boundary. Oldest first.
SELECT f.rule, o.light FROM flows f
JOIN outbox o ON o.last_seq = (SELECT min(last_seq) FROM outbox WHERE rule = f.rule AND last_seq > f.sealed)
WHERE f.sealed < f.last_seq AND o.page <= ? ORDER BY o.page;

-- name: overtaken_changes
-- Describes the rule's changes after seq ?2 that a batch would overtake if it ended at seq ?3.
SELECT assignment, last_seq, (
  SELECT coalesce(max(last_freeing_seq), 0) FROM outbox WHERE rule = ?1 AND last_freeing_seq > 0 AND last_freeing_seq <= ?3
) AS last_freeing_seq
FROM outbox WHERE rule = ?1 AND last_seq > ?2 AND last_seq <= ?3 ORDER BY last_seq DESC LIMIT 1;

-- name: business_time_range
-- Each subquery reads one end of a partial index.
SELECT (SELECT min(oldest_time) FROM outbox WHERE rule = ?1 AND oldest_time IS NOT NULL) AS oldest,
  (SELECT max(newest_time) FROM outbox WHERE rule = ?1 AND newest_time IS NOT NULL) AS newest;

-- name: first_seq_after
-- If ?2 falls inside a part, the next seq is assumed to be the rule's.
SELECT max(first_seq, ?2 + 1) FROM outbox WHERE rule = ?1 AND last_seq > ?2 ORDER BY last_seq LIMIT 1;

-- name: oldest_queue_position
SELECT queue_offset AS offset, queue_bytes AS read_bytes FROM outbox ORDER BY last_seq LIMIT 1;

-- name: delete_parts
DELETE FROM outbox WHERE rule = ? AND last_seq <= ? RETURNING changes, change_bytes;


-- Each rule's progress and counts (table `flows`). Its changes up to seq `sealed` have been put into encoded batches.

-- name: outbox_flows
SELECT rule, last_seq, sealed AS encoded, ever_sealed AS ever_encoded, received, finished, captured, captured_bytes,
  pending_events, pending_bytes, outside_events, outside_bytes, merged, expired
FROM flows;

-- name: count_captured
INSERT INTO flows (rule, last_seq, captured, pending_events, captured_bytes, pending_bytes) VALUES (?1, ?2, ?3, ?3, ?4, ?4)
ON CONFLICT (rule) DO UPDATE SET last_seq = ?2, captured = captured + ?3, pending_events = pending_events + ?3,
  captured_bytes = captured_bytes + ?4, pending_bytes = pending_bytes + ?4;

-- name: count_outside_window
INSERT INTO flows (rule, outside_events, outside_bytes) VALUES (?1, ?2, ?3)
ON CONFLICT (rule) DO UPDATE SET outside_events = outside_events + ?2, outside_bytes = outside_bytes + ?3;

-- name: set_skipped_counts
UPDATE flows SET merged = ?2, expired = ?3 WHERE rule = ?1;

-- name: mark_encoded
UPDATE flows SET sealed = ?2, ever_sealed = max(ever_sealed, ?2) WHERE rule = ?1;

-- name: mark_received
UPDATE flows SET received = max(received, ?2), sealed = max(sealed, ?2) WHERE rule = ?1;

-- name: mark_finished
UPDATE flows SET finished = ?2, pending_events = pending_events - ?3, pending_bytes = pending_bytes - ?4 WHERE rule = ?1;

-- name: rewind_flow
-- Goes back to seq ?2, but not before `finished`: the changes up to there have left the outbox.
UPDATE flows SET received = max(finished, min(received, ?2)), sealed = max(finished, min(received, ?2)) WHERE rule = ?1;


-- The bytes of the encoded batches (table `parcels`). The state record EncodedBatches describes them.

-- name: insert_encoded_batch
INSERT INTO parcels (body) VALUES (?) RETURNING number;

-- name: delete_encoded_batch
DELETE FROM parcels WHERE number = ?;


-- The baselines of the shore's rows that have missed expired changes (table `lapsed`), by the digest of their key.

-- name: has_lapsed_rows
SELECT EXISTS (SELECT 1 FROM lapsed WHERE rule = ?);

-- name: get_lapsed_baseline
SELECT baseline FROM lapsed WHERE rule = ? AND key = ?;

-- name: put_lapsed_baseline
INSERT OR REPLACE INTO lapsed (rule, key, baseline) VALUES (?, ?, ?);

-- name: delete_lapsed_baseline
DELETE FROM lapsed WHERE rule = ? AND key = ?;


-- The baselines of rows that the shore keeps but that the ship no longer sends (table `stale`).

-- name: has_stale_rows
SELECT EXISTS (SELECT 1 FROM stale WHERE rule = ?);

-- name: put_stale_baseline
INSERT OR REPLACE INTO stale (rule, key, baseline) VALUES (?, ?, ?);

-- name: pop_stale_baseline
DELETE FROM stale WHERE rule = ? AND key = ? RETURNING baseline;


-- The link's bytes by day and rule. An empty rule stands for all traffic. `told` is the total that was last reported.

-- name: add_usage
INSERT INTO usage (day, rule, up, down) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET up = up + ?3, down = down + ?4;

-- name: unreported_usage
SELECT day, rule, up, down, up + down - told AS unreported_bytes FROM usage WHERE told < up + down ORDER BY day LIMIT 2000;

-- name: mark_usage_reported
UPDATE usage SET told = ?3 WHERE day = ?1 AND rule = ?2;

-- name: delete_old_usage
DELETE FROM usage WHERE told = up + down AND day < date(?, '-400 days');


-- The last ten changes that the shore rejected.

-- name: insert_rejection
INSERT OR IGNORE INTO rejections (seq, rule, reason) VALUES (?, ?, ?);

-- name: delete_old_rejections
DELETE FROM rejections WHERE seq NOT IN (SELECT seq FROM rejections ORDER BY seq DESC LIMIT 10);

-- name: latest_rejections
SELECT seq, rule, reason FROM rejections ORDER BY seq;


-- The fragments of batches of commands that have arrived only in part (table `slices`). `parcel` is the batch's number.

-- name: insert_fragment
INSERT INTO slices (parcel, offset, size_bytes, body) VALUES (?, ?, ?, ?);

-- name: partial_batches
SELECT parcel AS batch, sum(size_bytes) AS size_bytes FROM slices GROUP BY parcel;

-- name: pop_fragments
DELETE FROM slices WHERE parcel = ? RETURNING offset, body;


-- The inbox (table `mailbox`): batches of commands that are not yet applied. A `turn` is a stream offset.

-- name: put_inbox_batch
INSERT OR REPLACE INTO mailbox (stream, last_turn, first_turn, assignment, size_bytes, tally, body)
VALUES (?, ?, ?, ?, ?, ?, ?);

-- name: inbox_batches
SELECT first_turn AS first_offset, last_turn AS last_offset, assignment, size_bytes FROM mailbox
WHERE stream = ? ORDER BY last_turn;

-- name: oldest_inbox_batch
SELECT first_turn AS first_offset, last_turn AS last_offset, assignment, size_bytes FROM mailbox
WHERE stream = ? ORDER BY last_turn LIMIT 1;

-- name: inbox_bodies
SELECT first_turn AS first_offset, body FROM mailbox WHERE stream = ? AND first_turn <= ? ORDER BY last_turn;

-- name: delete_inbox_batches
-- Returns the encoded size of each.
DELETE FROM mailbox WHERE stream = ? AND last_turn <= ? RETURNING length(body);

-- name: inbox_backlogs
-- `tally` is a JSON object of a batch's commands by rule. The batch's bytes are shared out in the same proportion.
SELECT key AS rule, sum(value) AS commands,
  sum(size_bytes * value / (SELECT sum(value) FROM json_each(tally))) AS size_bytes
FROM mailbox, json_each(tally) GROUP BY key;


-- The seq of the ship's last change to each key of a two-way rule, until the shore's `seen` has passed it.

-- name: put_own_write
INSERT OR REPLACE INTO own_writes (key, rule, seq) VALUES (?, ?, ?);

-- name: own_write_seq
SELECT seq FROM own_writes WHERE key = ?;

-- name: has_own_writes
SELECT EXISTS (SELECT 1 FROM own_writes);

-- name: delete_own_write
DELETE FROM own_writes WHERE key = ?;

-- name: delete_own_writes
DELETE FROM own_writes WHERE rule = ? AND seq <= ?;

-- name: free_key
INSERT INTO freed_keys (key, digest, moved, statement, rule, is_free) VALUES (?, ?, ?, ?, ?, 1)
ON CONFLICT (key) DO UPDATE SET digest = excluded.digest, moved = excluded.moved, statement = excluded.statement, is_free = 1;

-- name: take_freed_key
UPDATE freed_keys SET is_free = 0,
  reused_seq = CASE WHEN digest = ? OR moved AND ? OR statement = ? THEN reused_seq ELSE ? END
WHERE key = ? AND is_free;

-- name: rules_with_freed_keys
SELECT DISTINCT rule FROM freed_keys;

-- name: freed_key
SELECT is_free AND NOT moved AS is_free, reused_seq FROM freed_keys WHERE key = ?;


-- The keys whose commands were set aside. See set_aside.py.

-- name: put_set_aside
INSERT INTO set_aside (key, rule, collides) VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET collides = max(collides, excluded.collides), decided = 0;

-- name: is_set_aside
SELECT EXISTS (SELECT 1 FROM set_aside WHERE key = ? AND NOT decided);

-- name: has_collision
SELECT EXISTS (SELECT 1 FROM set_aside WHERE key = ? AND collides);

-- name: rules_with_keys_set_aside
SELECT DISTINCT rule FROM set_aside;

-- name: rules_with_collisions
SELECT DISTINCT rule FROM set_aside WHERE collides = 1;

-- name: mark_collision_decided
-- Returns a row only if the key has a collision.
UPDATE set_aside SET decided = 1 WHERE key = ? AND collides RETURNING decided;

-- name: delete_set_aside
DELETE FROM set_aside WHERE key = ?;

-- name: delete_decided_collisions
DELETE FROM set_aside WHERE collides = 1 AND decided;


-- The shore's chunk requests (table `asks`), until their replies are in the outbox.

-- name: insert_chunk_request
INSERT OR IGNORE INTO asks (number, body) VALUES (?, ?);

-- name: oldest_chunk_requests
SELECT body FROM asks ORDER BY number LIMIT 50;

-- name: delete_chunk_request
DELETE FROM asks WHERE number = ?;


-- Copies of control messages (table `unread_letters`). See unread_messages.py. A `turn` is a stream offset.

-- name: insert_unread_message
INSERT INTO unread_letters (stream, turn, fingerprint, body) VALUES (?, ?, ?, ?);

-- name: unread_messages
SELECT stream, turn AS offset, body FROM unread_letters ORDER BY id;

-- name: delete_uncommitted_messages
DELETE FROM unread_letters WHERE stream = ? AND turn > ?;

-- name: delete_messages_through
-- Intake reads the messages in the order in which they were stored, so it has passed the earlier ones too.
DELETE FROM unread_letters WHERE id <= (SELECT min(id) FROM unread_letters WHERE fingerprint = ?);


-- The keys of shore-to-ship rules whose rows the application has written on board.

-- name: put_target_edit
INSERT OR REPLACE INTO target_edits (rule, key) VALUES (?, ?);

-- name: is_target_edit
-- x'90' is the empty key in MessagePack, which stands for any row of the rule.
SELECT EXISTS (SELECT 1 FROM target_edits WHERE rule = ? AND key IN (?, x'90'));

-- name: delete_old_target_edits
DELETE FROM target_edits WHERE id <= (SELECT max(id) FROM target_edits) - ?;


-- The rows that the ship retains outside its scope. See retained_rows.py.

-- name: rules_with_retained_rows
-- It skips from rule to rule in the index, where DISTINCT would read every row.
WITH RECURSIVE found (rule) AS (
  SELECT min(rule) FROM retained_rows
  UNION ALL SELECT (SELECT min(rule) FROM retained_rows WHERE rule > found.rule) FROM found WHERE rule IS NOT NULL
)
SELECT rule FROM found WHERE rule IS NOT NULL;

-- name: retained_keys
SELECT key FROM retained_rows WHERE rule = ?;

-- name: retained_keys_after
SELECT key FROM retained_rows WHERE rule = ? AND key > ? ORDER BY key LIMIT ?;

-- name: retained_digests
SELECT digests FROM retained_rows WHERE rule = ? AND key = ?;

-- name: put_retained_row
INSERT OR REPLACE INTO retained_rows VALUES (?, ?, ?);

-- name: delete_retained_row
DELETE FROM retained_rows WHERE rule = ? AND key = ?;
