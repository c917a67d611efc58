package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import com.github.shyiko.mysql.binlog.event.Event;
import com.github.shyiko.mysql.binlog.event.EventData;
import com.github.shyiko.mysql.binlog.event.EventHeaderV4;
import com.github.shyiko.mysql.binlog.event.EventType;
import com.github.shyiko.mysql.binlog.event.QueryEventData;
import com.github.shyiko.mysql.binlog.event.TableMapEventData;
import com.github.shyiko.mysql.binlog.event.TransactionPayloadEventData;
import com.github.shyiko.mysql.binlog.event.deserialization.EventDeserializer.EventDataWrapper;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.regex.Pattern;
import org.apache.kafka.connect.header.Headers;

/**
 * Notices the writes that Debezium drops or gets wrong. It sees each binlog event before Debezium does, and what it
 * notices leaves as a header on a record no later than the write's own.
 */
final class UnseenWrites implements BinaryLogClient.EventListener {
    private static final int MAX_SQL_CHARS = 1 << 16;
    private static final Pattern HARMLESS =
            Pattern.compile("SAVEPOINT|ROLLBACK TO|RELEASE|XA END|(CREATE|DROP) ", Pattern.CASE_INSENSITIVE);

    private record Unseen(long file, long transaction, String header) {}

    private static final Queue<Unseen> PENDING = new ConcurrentLinkedQueue<>();

    private final BinaryLogClient client;
    private final List<TableMapEventData> mapped = new ArrayList<>();
    private final Set<String> told = new HashSet<>();
    private EventType previous;
    private long transaction;
    private boolean open;
    private boolean xa;

    UnseenWrites(BinaryLogClient client) {
        this.client = client;
        PENDING.clear();
    }

    /** Moves into the headers what has been noticed up to a record's offset. */
    static void tell(Map<String, ?> offset, Headers headers) {
        for (Unseen next; (next = PENDING.peek()) != null; PENDING.poll()) {
            long file = number((String) offset.get("file"));
            if (file < next.file() || file == next.file() && ((Number) offset.get("pos")).longValue() < next.transaction()) return;
            headers.addString("hawser.unseen", next.header());
        }
    }

    private static long number(String file) {
        return Long.parseLong(file.substring(file.lastIndexOf('.') + 1));
    }

    @Override
    public void onEvent(Event event) {
        EventHeaderV4 header = event.getHeader();
        EventData data = event.getData() instanceof EventDataWrapper wrapper ? wrapper.getInternal() : event.getData();
        long position = header.getPosition();
        switch (header.getEventType()) {
            case GTID, ANONYMOUS_GTID -> {
                transaction = position;
                open = xa = false;
                told.clear();
            }
            case QUERY -> query((QueryEventData) data, position);
            case EXECUTE_LOAD_QUERY -> notice(position, "statement", "", "", "");
            case TABLE_MAP -> {
                if (previous != EventType.TABLE_MAP) mapped.clear();
                mapped.add((TableMapEventData) data);
                if (xa) notice(position, "xa", (TableMapEventData) data);
            }
            case PARTIAL_UPDATE_ROWS_EVENT -> noticeAll(position, "partial", mapped);
            case TRANSACTION_PAYLOAD -> {
                List<TableMapEventData> tables = new ArrayList<>();
                for (Event inner : ((TransactionPayloadEventData) data).getUncompressedEvents()) {
                    if (inner.getData() instanceof TableMapEventData table) tables.add(table);
                }
                noticeAll(position, "compressed", tables);
            }
            default -> {}
        }
        previous = header.getEventType();
    }

    private void query(QueryEventData query, long position) {
        String sql = query.getSql();
        if (sql.equals("BEGIN") || sql.startsWith("XA START")) {
            open = true;
            xa = !sql.equals("BEGIN");
        } else if (sql.equals("COMMIT") || sql.equals("ROLLBACK") || sql.startsWith("XA COMMIT")) {
            open = false;
        } else if (open && !HARMLESS.matcher(sql).lookingAt()) {
            notice(position, "statement", query.getDatabase(), "", sql.substring(0, Math.min(sql.length(), MAX_SQL_CHARS)));
            // Debezium would log its values, or take it for DDL and stop.
            query.setSql("INSERT INTO hidden VALUES ()");
        }
    }

    /** Each gets a position of its own, by which a repeat is known. */
    private void noticeAll(long position, String kind, List<TableMapEventData> tables) {
        for (TableMapEventData table : tables) {
            if (notice(position, kind, table)) position++;
        }
    }

    private boolean notice(long position, String kind, TableMapEventData table) {
        boolean first = told.add(table.getDatabase() + "\0" + table.getTable());
        if (first) notice(position, kind, table.getDatabase(), table.getTable(), "");
        return first;
    }

    private void notice(long position, String kind, String database, String table, String sql) {
        String file = client.getBinlogFilename();
        String header = String.join("\0", file, Long.toString(position), kind, database, table, sql);
        PENDING.add(new Unseen(number(file), transaction, header));
    }
}
