-- name: get_fact
SELECT body FROM facts WHERE name = ?;

-- name: put_fact
INSERT OR REPLACE INTO facts (name, body) VALUES (?, ?);

-- name: get_assignment
SELECT body FROM assignments WHERE id = ?;

-- name: put_assignment
INSERT OR IGNORE INTO assignments (id, body) VALUES (?, ?);

-- name: last_assignment
SELECT coalesce(max(id), 0) FROM assignments;

-- name: latest_assignments
SELECT max(id) FROM assignments GROUP BY json_extract(body, '$.rule.name');

-- name: append_part
INSERT INTO outbox (
  rule, assignment, page, opens, queue_offset, queue_bytes, first_seq, last_seq, size_bytes, changes, change_bytes,
  last_freeing_seq, light, oldest_time, newest_time, body
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: put_part_format
INSERT INTO outbox_formats (last_seq, format) VALUES (?, ?);

-- name: count_captured
INSERT INTO flows (rule, last_seq, captured, pending_events, captured_bytes, pending_bytes) VALUES (?1, ?2, ?3, ?3, ?4, ?4)
ON CONFLICT (rule) DO UPDATE SET last_seq = ?2, captured = captured + ?3, pending_events = pending_events + ?3,
  captured_bytes = captured_bytes + ?4, pending_bytes = pending_bytes + ?4;

-- name: count_outside
INSERT INTO flows (rule, outside_events, outside_bytes) VALUES (?1, ?2, ?3)
ON CONFLICT (rule) DO UPDATE SET outside_events = outside_events + ?2, outside_bytes = outside_bytes + ?3;

-- name: flows
SELECT rule, last_seq, sealed, ever_sealed, received, finished, captured, captured_bytes, pending_events, pending_bytes,
  outside_events, outside_bytes, merged, expired
FROM flows;

-- name: unsealed_heads
SELECT f.rule, o.page, o.light FROM flows f
JOIN outbox o ON o.last_seq = (SELECT min(last_seq) FROM outbox WHERE rule = f.rule AND last_seq > f.sealed)
WHERE f.sealed < f.last_seq AND o.page <= ? ORDER BY o.page;

-- name: parts
SELECT page, last_seq, opens, light, assignment, size_bytes FROM outbox
WHERE rule = ? AND last_seq > ? AND page <= ? ORDER BY last_seq;

-- name: next_part
SELECT last_seq, assignment FROM outbox WHERE rule = ? AND last_seq > ? ORDER BY last_seq LIMIT 1;

-- name: part_body
SELECT coalesce(format, 1), body FROM outbox LEFT JOIN outbox_formats USING (last_seq) WHERE last_seq = ?;

-- name: overtaken
SELECT assignment, last_seq, (
  SELECT coalesce(max(last_freeing_seq), 0) FROM outbox WHERE rule = ?1 AND last_freeing_seq > 0 AND last_freeing_seq <= ?3
)
FROM outbox WHERE rule = ?1 AND last_seq > ?2 AND last_seq <= ?3 ORDER BY last_seq DESC LIMIT 1;

-- name: business_times
SELECT (SELECT min(oldest_time) FROM outbox WHERE rule = ?1 AND oldest_time IS NOT NULL),
  (SELECT max(newest_time) FROM outbox WHERE rule = ?1 AND newest_time IS NOT NULL);

-- name: first_seq_after
SELECT max(first_seq, ?2 + 1) FROM outbox WHERE rule = ?1 AND last_seq > ?2 ORDER BY last_seq LIMIT 1;

-- name: mark_sealed
UPDATE flows SET sealed = ?2, ever_sealed = max(ever_sealed, ?2) WHERE rule = ?1;

-- name: mark_received
UPDATE flows SET received = max(received, ?2), sealed = max(sealed, ?2) WHERE rule = ?1;

-- name: rewind
UPDATE flows SET received = max(finished, min(received, ?2)), sealed = max(finished, min(received, ?2)) WHERE rule = ?1;

-- name: finish_parts
DELETE FROM outbox WHERE rule = ? AND last_seq <= ? RETURNING changes, change_bytes;

-- name: mark_finished
UPDATE flows SET finished = ?2, pending_events = pending_events - ?3, pending_bytes = pending_bytes - ?4 WHERE rule = ?1;

-- name: put_spared
UPDATE flows SET merged = ?2, expired = ?3 WHERE rule = ?1;

-- name: oldest_record
SELECT queue_offset, queue_bytes FROM outbox ORDER BY last_seq LIMIT 1;

-- name: put_parcel
INSERT INTO parcels (body) VALUES (?);

-- name: drop_parcel
DELETE FROM parcels WHERE number = ?;

-- name: has_lapsed
SELECT 1 FROM lapsed WHERE rule = ? LIMIT 1;

-- name: lapsed
SELECT baseline FROM lapsed WHERE rule = ? AND key = ?;

-- name: put_lapsed
INSERT OR REPLACE INTO lapsed (rule, key, baseline) VALUES (?, ?, ?);

-- name: drop_lapsed
DELETE FROM lapsed WHERE rule = ? AND key = ?;

-- name: add_usage
INSERT INTO usage (day, rule, up, down) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET up = up + ?3, down = down + ?4;

-- name: untold_usage
SELECT day, rule, up, down, up + down - told FROM usage WHERE told < up + down ORDER BY day LIMIT 2000;

-- name: mark_told
UPDATE usage SET told = ?3 WHERE day = ?1 AND rule = ?2;

-- name: forget_usage
DELETE FROM usage WHERE told = up + down AND day < date(?, '-400 days');

-- name: has_stale
SELECT 1 FROM stale WHERE rule = ? LIMIT 1;

-- name: put_stale
INSERT OR REPLACE INTO stale (rule, key, baseline) VALUES (?, ?, ?);

-- name: take_stale
DELETE FROM stale WHERE rule = ? AND key = ? RETURNING baseline;

-- name: put_rejection
INSERT OR IGNORE INTO rejections (seq, rule, reason) VALUES (?, ?, ?);

-- name: forget_old_rejections
DELETE FROM rejections WHERE seq NOT IN (SELECT seq FROM rejections ORDER BY seq DESC LIMIT 10);

-- name: rejections
SELECT seq, rule, reason FROM rejections ORDER BY seq;

-- name: put_slice
INSERT INTO slices (parcel, offset, size_bytes, body) VALUES (?, ?, ?, ?);

-- name: held_slices
SELECT parcel, sum(size_bytes) FROM slices GROUP BY parcel;

-- name: take_slices
DELETE FROM slices WHERE parcel = ? RETURNING offset, body;

-- name: put_commands
INSERT OR REPLACE INTO mailbox (stream, last_turn, first_turn, assignment, size_bytes, tally, body)
VALUES (?, ?, ?, ?, ?, ?, ?);

-- name: command_batches
SELECT last_turn, size_bytes FROM mailbox WHERE stream = ? ORDER BY last_turn;

-- name: command_bodies
SELECT first_turn, body FROM mailbox WHERE stream = ? AND first_turn <= ? ORDER BY last_turn;

-- name: drop_commands
DELETE FROM mailbox WHERE stream = ? AND last_turn <= ? RETURNING length(body);

-- name: oldest_commands
SELECT first_turn, assignment FROM mailbox WHERE stream = ? ORDER BY last_turn LIMIT 1;

-- name: count_commands
SELECT key, sum(value), sum(size_bytes * value / (SELECT sum(value) FROM json_each(tally)))
FROM mailbox, json_each(tally) GROUP BY key;

-- name: put_own_write
INSERT OR REPLACE INTO own_writes (key, rule, seq) VALUES (?, ?, ?);

-- name: own_write
SELECT seq FROM own_writes WHERE key = ?;

-- name: has_own_writes
SELECT 1 FROM own_writes LIMIT 1;

-- name: forget_own_writes
DELETE FROM own_writes WHERE rule = ? AND seq <= ?;

-- name: put_set_aside
INSERT INTO set_aside (key, rule, collides) VALUES (?, ?, ?)
ON CONFLICT (key) DO UPDATE SET collides = max(collides, excluded.collides), decided = 0;

-- name: drop_set_aside
DELETE FROM set_aside WHERE key = ?;

-- name: mark_collision_decided
UPDATE set_aside SET decided = 1 WHERE key = ? AND collides;

-- name: drop_decided_collisions
DELETE FROM set_aside WHERE collides = 1 AND decided;

-- name: is_set_aside
SELECT 1 FROM set_aside WHERE key = ? AND NOT decided;

-- name: set_aside_rules
SELECT DISTINCT rule FROM set_aside;

-- name: has_collision
SELECT 1 FROM set_aside WHERE key = ? AND collides;

-- name: collided_rules
SELECT DISTINCT rule FROM set_aside WHERE collides = 1;

-- name: put_ask
INSERT OR IGNORE INTO asks (number, body) VALUES (?, ?);

-- name: asks
SELECT body FROM asks ORDER BY number LIMIT 50;

-- name: drop_ask
DELETE FROM asks WHERE number = ?;

-- name: tables
SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%';

-- name: drop_uncommitted_letters
DELETE FROM unread_letters WHERE stream = ? AND turn > ?;

-- name: keep_letter
INSERT INTO unread_letters (stream, turn, fingerprint, body) VALUES (?, ?, ?, ?);

-- name: forget_letters
-- They are read in the order in which they were kept.
DELETE FROM unread_letters WHERE id <= (SELECT min(id) FROM unread_letters WHERE fingerprint = ?);

-- name: unread_letters
SELECT stream, turn, body FROM unread_letters ORDER BY id;

-- name: put_target_edit
INSERT OR REPLACE INTO target_edits (rule, key) VALUES (?, ?);

-- name: forget_old_target_edits
DELETE FROM target_edits WHERE id <= (SELECT max(id) FROM target_edits) - ?;

-- name: is_target_edit
SELECT 1 FROM target_edits WHERE rule = ? AND key IN (?, x'90');
