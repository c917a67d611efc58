CREATE DATABASE IF NOT EXISTS hawser CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS hawser.format (version INT PRIMARY KEY) ENGINE = InnoDB;
INSERT IGNORE INTO hawser.format VALUES (1);

CREATE TABLE IF NOT EXISTS hawser.marker (
  kind VARCHAR(32) PRIMARY KEY,
  n BIGINT NOT NULL DEFAULT 0,
  note VARCHAR(255) NOT NULL DEFAULT ''
) ENGINE = InnoDB;
INSERT IGNORE INTO hawser.marker (kind) VALUES ('pulse'), ('barrier'), ('fence'), ('activation'), ('watermark');

-- How far each stream of each origin has been applied, and the outcome of its last transaction.
CREATE TABLE IF NOT EXISTS hawser.ledger (
  origin VARCHAR(63) NOT NULL,
  epoch INT NOT NULL,
  stream VARCHAR(80) NOT NULL,
  n BIGINT NOT NULL DEFAULT 0,
  seq BIGINT NOT NULL DEFAULT 0,
  outcome MEDIUMBLOB,
  -- Only ever filled inside a transaction: letters pass through here into the binlog.
  letters MEDIUMBLOB,
  PRIMARY KEY (origin, epoch, stream)
) ENGINE = InnoDB;

-- These let Hawser warn of triggers without the privilege to create or drop them. Release 0.1.0 calls the first.
DROP PROCEDURE IF EXISTS hawser.list_triggers;
CREATE PROCEDURE hawser.list_triggers() READS SQL DATA SQL SECURITY DEFINER
  SELECT event_object_schema, event_object_table, trigger_name FROM information_schema.triggers;
DROP PROCEDURE IF EXISTS hawser.list_triggers_with_text;
CREATE PROCEDURE hawser.list_triggers_with_text() READS SQL DATA SQL SECURITY DEFINER
  SELECT event_object_schema, event_object_table, trigger_name, action_statement, sql_mode FROM information_schema.triggers;
