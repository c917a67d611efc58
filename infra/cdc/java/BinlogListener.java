package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import com.github.shyiko.mysql.binlog.event.DeleteRowsEventData;
import com.github.shyiko.mysql.binlog.event.Event;
import com.github.shyiko.mysql.binlog.event.EventData;
import com.github.shyiko.mysql.binlog.event.EventHeaderV4;
import com.github.shyiko.mysql.binlog.event.EventType;
import com.github.shyiko.mysql.binlog.event.GtidEventData;
import com.github.shyiko.mysql.binlog.event.GtidTaggedEventData;
import com.github.shyiko.mysql.binlog.event.TableMapEventData;
import com.github.shyiko.mysql.binlog.event.TransactionPayloadEventData;
import com.github.shyiko.mysql.binlog.event.UpdateRowsEventData;
import com.github.shyiko.mysql.binlog.event.WriteRowsEventData;
import hawser.capture.EventReader.Statement;
import hawser.capture.EventReader.UnreadableRows;
import io.debezium.connector.binlog.BinlogConnectorConfig;
import io.debezium.pipeline.ErrorHandler;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Supplier;
import java.util.regex.Pattern;

/** Handles each binlog event before Debezium does. It hides DDL from Debezium, and reports uncaptured writes. */
final class BinlogListener extends BinaryLogClient.AbstractLifecycleListener implements BinaryLogClient.EventListener {
    private static final int MAX_DML_CHARS = 1 << 16, MAX_DDL_CHARS = 4 << 20;
    private static final Pattern NO_WRITE = Pattern.compile("SAVEPOINT|RELEASE|XA (END|PREPARE|COMMIT|ROLLBACK)");
    /** CREATE TABLE ... SELECT is logged as DDL and rows in one transaction. */
    private static final Pattern DDL_IN_TRANSACTION = Pattern.compile("(CREATE|DROP) ");
    /** Account statements, which MySQL logs in a spelling of its own. They can contain the hash of a password. */
    private static final Pattern ACCOUNTS = Pattern.compile("(CREATE|ALTER) USER|SET PASSWORD|GRANT");

    private final BinlogConnectorConfig config;
    private final TableMaps tables;
    private final OwnRecords records;
    private final ErrorHandler errors;
    private final Supplier<List<String>> findUnlogged;
    private List<String> unlogged;
    /** The captured tables of the current statement by their ids, and those of the transaction by their names. */
    private final Map<Long, TableMapEventData> mapped = new HashMap<>();
    private final Map<String, TableMapEventData> written = new LinkedHashMap<>();
    private final Set<String> told = new HashSet<>();
    private EventType previous;
    private long lastPosition, nextIndex;
    private boolean fresh, first, open, xa, failed;

    BinlogListener(
            BinlogConnectorConfig config, TableMaps tables, OwnRecords records, boolean fresh, ErrorHandler errors,
            Supplier<List<String>> findUnlogged) {
        this.config = config;
        this.tables = tables;
        this.records = records;
        this.fresh = fresh;
        this.errors = errors;
        this.findUnlogged = findUnlogged;
    }

    @Override
    public void onConnect(BinaryLogClient client) {
        first = true;
    }

    /** On a failure, stops the task and hides all later events. The binlog client would only log the exception and go on. */
    @Override
    public void onEvent(Event event) {
        EventHeaderV4 header = event.getHeader();
        EventType type = header.getEventType();
        try {
            if (!failed) handle(header, event.getData());
        } catch (InterruptedException | RuntimeException error) {
            failed = true;
            errors.setProducerThrowable(error);
        }
        if (failed) header.setEventType(EventType.IGNORABLE);
        previous = type;
    }

    private void handle(EventHeaderV4 header, EventData data) throws InterruptedException {
        long position = unwrappedPosition(header);
        RowSource.firstIndex = nextIndex;
        switch (header.getEventType()) {
            case FORMAT_DESCRIPTION -> startFile(header);
            case GTID, ANONYMOUS_GTID -> startTransaction(header, ((GtidEventData) data).getOriginalCommitTimestamp());
            case GTID_TAGGED -> startTransaction(header, ((GtidTaggedEventData) data).getOriginalCommitTimestamp());
            case QUERY -> {
                // Without GTIDs, a restart begins just after the event that starts a transaction.
                if (previous == EventType.FORMAT_DESCRIPTION) startTransaction(header, 0);
                statement((Statement) data, position);
            }
            case TABLE_MAP -> tableMap((TableMapEventData) data, position);
            case EXECUTE_LOAD_QUERY -> records.sendUnseen(position, "statement", "", "", "");
            case INCIDENT -> records.sendUnseen(position, "incident", "", "", "");
            case PARTIAL_UPDATE_ROWS_EVENT -> tellUnseen(position, "partial", mapped.values());
            case TRANSACTION_PAYLOAD -> {
                List<TableMapEventData> inside = ((TransactionPayloadEventData) data).getUncompressedEvents().stream()
                        .map(Event::<EventData>getData)
                        .filter(TableMapEventData.class::isInstance)
                        .map(TableMapEventData.class::cast)
                        .toList();
                tellUnseen(position, "compressed", inside);
                header.setEventType(EventType.IGNORABLE);
            }
            default -> rows(header, data, position);
        }
    }

    /** Returns the event's position in 64 bits. The binlog has only 32, and one transaction can take a file past 4 GiB. */
    private long unwrappedPosition(EventHeaderV4 header) {
        EventType type = header.getEventType();
        if (type == EventType.ROTATE || type == EventType.FORMAT_DESCRIPTION) {
            lastPosition = 0;
        } else if (type != EventType.HEARTBEAT && type != EventType.HEARTBEAT_V2 && header.getNextPosition() != 0) {
            while (header.getNextPosition() < lastPosition) header.setNextPosition(header.getNextPosition() + (1L << 32));
            lastPosition = header.getNextPosition();
        }
        return header.getPosition();
    }

    /**
     * Reports the start of a binlog file. MySQL sends a file's format description wherever in the file the reading
     * starts, and its server id and time distinguish one file from another.
     */
    private void startFile(EventHeaderV4 header) throws InterruptedException {
        if (first) unlogged = findUnlogged.get();
        records.send("binlog", 0, Map.of(
                "server", header.getServerId(), "created_ms", header.getTimestamp(),
                "first", first, "fresh", fresh, "by_gtid", records.resumesByGtid(), "unlogged", unlogged));
        first = fresh = false;
    }

    private void startTransaction(EventHeaderV4 header, long committedMicros) {
        RowSource.committedMs = committedMicros == 0 ? header.getTimestamp() : committedMicros / 1000;
        RowSource.firstIndex = nextIndex = 0;
        open = xa = false;
        told.clear();
        written.clear();
    }

    private void statement(Statement statement, long position) throws InterruptedException {
        String sql = statement.getSql();
        if (sql.equals("BEGIN") || sql.equals("COMMIT") || sql.startsWith("XA START")) {
            open = !sql.equals("COMMIT");
            xa = sql.startsWith("XA");
            return;
        }
        // Debezium skips an INSERT. It would parse anything else as DDL, and stop at what it cannot read.
        statement.setSql(sql.equals("ROLLBACK") ? "COMMIT" : "INSERT INTO hidden VALUES ()");
        if (NO_WRITE.matcher(sql).lookingAt() || ACCOUNTS.matcher(sql).lookingAt()) return;
        if (sql.startsWith("ROLLBACK")) {
            // MySQL leaves the rows in its binlog if the transaction has also logged a statement that cannot be rolled back.
            tellUnseen(position, "rolled back", written.values());
        } else if (open && !DDL_IN_TRANSACTION.matcher(sql).lookingAt()) {
            records.sendUnseen(position, "statement", statement.getDatabase(), "", cut(sql, MAX_DML_CHARS));
        } else {
            NoSchemaHistory.deleteEarlier(config.getConfig());
            tables.forget();
            records.send("statement", position, Map.of(
                    "db", statement.getDatabase(), "sql", cut(sql, MAX_DDL_CHARS), "sql_mode", statement.sqlMode));
            nextIndex++;
        }
    }

    private static String cut(String text, int length) {
        return text.substring(0, Math.min(text.length(), length));
    }

    private void tableMap(TableMapEventData table, long position) throws InterruptedException {
        if (previous != EventType.TABLE_MAP) {
            mapped.clear();
            RowSource.statement = position;
        }
        if (!tables.register(table, position)) return;
        mapped.put(table.getTableId(), table);
        written.put(name(table), table);
        if (xa) tellUnseen(position, "xa", List.of(table));
    }

    private void rows(EventHeaderV4 header, EventData data, long position) throws InterruptedException {
        if (data instanceof UnreadableRows unreadable) {
            tellUnseen(position, "unreadable", unreadable.table() == null ? mapped.values() : List.of(unreadable.table()));
            header.setEventType(EventType.IGNORABLE);
        }
        if (data instanceof WriteRowsEventData inserts) take(data, inserts.getTableId(), inserts.getRows());
        if (data instanceof UpdateRowsEventData updates) take(data, updates.getTableId(), updates.getRows());
        if (data instanceof DeleteRowsEventData deletes) take(data, deletes.getTableId(), deletes.getRows());
    }

    private void take(EventData data, long tableId, List<?> rows) {
        TableMapEventData table = mapped.get(tableId);
        if (table == null) return;
        RowSource.table = table;
        RowSource.partial = PartialRows.widen(data, table.getColumnTypes().length);
        nextIndex += rows.size();
    }

    /** Reports uncaptured writes, once a table and transaction. Each gets its own position, which identifies a repeat. */
    private void tellUnseen(long position, String kind, Collection<TableMapEventData> unseen) throws InterruptedException {
        for (TableMapEventData table : unseen) {
            if (told.add(name(table))) records.sendUnseen(position++, kind, table.getDatabase(), table.getTable(), "");
        }
    }

    private static String name(TableMapEventData table) {
        return table.getDatabase() + "\0" + table.getTable();
    }
}
