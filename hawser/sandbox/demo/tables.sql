-- The demo's application, which is the same on every site. The comment marks a table whose rows the demo may delete.
CREATE TABLE IF NOT EXISTS ship (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  name VARCHAR(63) NOT NULL
) COMMENT 'hawser demo';

CREATE TABLE IF NOT EXISTS machine (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  ship_id BIGINT NOT NULL,
  name VARCHAR(100) NOT NULL,
  FOREIGN KEY (ship_id) REFERENCES ship (id)
) COMMENT 'hawser demo';

CREATE TABLE IF NOT EXISTS job (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  machine_id BIGINT NOT NULL,
  title VARCHAR(200) NOT NULL,
  status ENUM('open', 'started', 'done', 'cancelled') NOT NULL DEFAULT 'open',
  FOREIGN KEY (machine_id) REFERENCES machine (id)
) COMMENT 'hawser demo';

CREATE TABLE IF NOT EXISTS job_note (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  job_id BIGINT NOT NULL,
  body VARCHAR(1000) NOT NULL,
  FOREIGN KEY (job_id) REFERENCES job (id)
) COMMENT 'hawser demo';

CREATE TABLE IF NOT EXISTS spare (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  ship_id BIGINT NOT NULL,
  name VARCHAR(100) NOT NULL,
  quantity INT NOT NULL,
  FOREIGN KEY (ship_id) REFERENCES ship (id)
) COMMENT 'hawser demo';

CREATE TABLE IF NOT EXISTS engine_reading (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  ship_id BIGINT NOT NULL,
  taken_at DATETIME NOT NULL,
  rpm DECIMAL(5, 1) NOT NULL,
  fuel_kg_h DECIMAL(8, 3),
  torque_knm DECIMAL(8, 3),
  FOREIGN KEY (ship_id) REFERENCES ship (id)
) COMMENT 'hawser demo';
