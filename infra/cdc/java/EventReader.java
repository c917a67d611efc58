package hawser.capture;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.github.shyiko.mysql.binlog.event.Event;
import com.github.shyiko.mysql.binlog.event.EventData;
import com.github.shyiko.mysql.binlog.event.EventType;
import com.github.shyiko.mysql.binlog.event.QueryEventData;
import com.github.shyiko.mysql.binlog.event.TableMapEventData;
import com.github.shyiko.mysql.binlog.event.deserialization.EventDataDeserializer;
import com.github.shyiko.mysql.binlog.event.deserialization.EventDeserializer;
import com.github.shyiko.mysql.binlog.event.deserialization.GtidEventDataDeserializer;
import com.github.shyiko.mysql.binlog.event.deserialization.TableMapEventDataDeserializer;
import com.github.shyiko.mysql.binlog.event.deserialization.TableMapEventMetadataDeserializer;
import com.github.shyiko.mysql.binlog.io.ByteArrayInputStream;
import io.debezium.connector.binlog.BinlogConnectorConfig;
import io.debezium.connector.binlog.charset.BinlogCharsetRegistry;
import io.debezium.connector.binlog.event.RowDeserializers.DeleteRowsDeserializer;
import io.debezium.connector.binlog.event.RowDeserializers.UpdateRowsDeserializer;
import io.debezium.connector.binlog.event.RowDeserializers.WriteRowsDeserializer;
import io.debezium.connector.binlog.event.TransactionPayloadDeserializer;
import java.io.IOException;
import java.io.PushbackInputStream;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;

/**
 * Debezium's readers of binlog events, with the fields that they skip: a statement's character set and SQL mode, the
 * flags of rows, the bytes of names and labels, and the commit time of a transaction that has no GTID.
 */
final class EventReader extends EventDeserializer {
    private static final int FLAGS = 0, SQL_MODE = 1, AUTO_INCREMENT = 3, CHARSET = 4, CATALOG = 6;
    private static final int TABLE_ID_BYTES = 6, NO_FOREIGN_KEY_CHECKS = 2;

    static final class Statement extends QueryEventData {
        long sqlMode;
    }

    /** Replaces the data of a rows event that could not be read. */
    record UnreadableRows(TableMapEventData table) implements EventData {}

    private final Map<Long, TableMapEventData> tables = new HashMap<>();
    private final Map<Long, byte[]> tableBytes = new HashMap<>();
    private final BinlogCharsetRegistry charsets;

    EventReader(BinlogConnectorConfig config) {
        charsets = config.getServiceRegistry().getService(BinlogCharsetRegistry.class);
        var failures = config.getEventProcessingFailureHandlingMode();
        setEventDataDeserializer(EventType.ANONYMOUS_GTID, new GtidEventDataDeserializer());
        setEventDataDeserializer(EventType.QUERY, this::statement);
        setEventDataDeserializer(EventType.TABLE_MAP, this::tableMap);
        setEventDataDeserializer(EventType.TRANSACTION_PAYLOAD, new TransactionPayloadDeserializer(tables, failures, true));
        readRows(EventType.WRITE_ROWS, new WriteRowsDeserializer(tables, failures, true));
        readRows(EventType.UPDATE_ROWS, new UpdateRowsDeserializer(tables, failures, true));
        readRows(EventType.DELETE_ROWS, new DeleteRowsDeserializer(tables, failures, true));
        readRows(EventType.EXT_WRITE_ROWS, new WriteRowsDeserializer(tables, failures, true).setMayContainExtraInformation(true));
        readRows(EventType.EXT_UPDATE_ROWS, new UpdateRowsDeserializer(tables, failures, true).setMayContainExtraInformation(true));
        readRows(EventType.EXT_DELETE_ROWS, new DeleteRowsDeserializer(tables, failures, true).setMayContainExtraInformation(true));
    }

    @Override
    public Event nextEvent(ByteArrayInputStream input) throws IOException {
        Event event = super.nextEvent(input);
        // A rotation with no time only tells a client where it has connected, which can be inside a transaction.
        if (event != null && event.getHeader().getEventType() == EventType.ROTATE && event.getHeader().getTimestamp() != 0) {
            tables.clear();
            tableBytes.clear();
        }
        return event;
    }

    private void readRows(EventType type, EventDataDeserializer<?> debezium) {
        setEventDataDeserializer(type, input -> {
            int length = input.available();
            byte[] head = input.read(TABLE_ID_BYTES + 2);
            RowSource.unchecked = (head[TABLE_ID_BYTES] & NO_FOREIGN_KEY_CHECKS) != 0;
            var again = new PushbackInputStream(input, head.length);
            again.unread(head);
            var whole = new ByteArrayInputStream(again);
            whole.enterBlock(length);
            try {
                return debezium.deserialize(whole);
            } catch (RuntimeException error) {
                return new UnreadableRows(tables.get(new ByteArrayInputStream(head).readLong(TABLE_ID_BYTES)));
            }
        });
    }

    private Statement statement(ByteArrayInputStream input) throws IOException {
        var statement = new Statement();
        statement.setThreadId(input.readLong(4));
        input.skip(7);
        var status = new ByteArrayInputStream(input.read(input.readInteger(2)));
        String encoding = null;
        // MySQL writes these status variables first, and the character set last of them.
        for (int code = FLAGS; code >= 0 && code != CHARSET; ) {
            switch (code = status.available() > 0 ? status.read() : -1) {
                case FLAGS, AUTO_INCREMENT -> status.skip(4);
                case SQL_MODE -> statement.sqlMode = status.readLong(8);
                case CATALOG -> status.skip(status.read());
                case CHARSET -> encoding = encodingOf(status.readInteger(2));
                default -> code = -1;
            }
        }
        statement.setDatabase(input.readZeroTerminatedString());
        statement.setSql(new String(input.read(input.available()), Objects.requireNonNullElse(encoding, "UTF-8")));
        return statement;
    }

    /** Returns Java's name for a collation's encoding. Null means UTF-8, which also stands in for binary and unknown sets. */
    private String encodingOf(int collation) {
        String charset = collation < charsets.getCharsetMapSize() ? charsets.getCharsetNameForCollationIndex(collation) : null;
        return charset == null || charset.equals("binary") ? null : charsets.getJavaEncodingForCharSet(charset);
    }

    /** Reads a table map, and returns the same object while its bytes are the same. In its metadata, a char is one byte. */
    private TableMapEventData tableMap(ByteArrayInputStream input) throws IOException {
        byte[] bytes = input.read(input.available());
        long id = new ByteArrayInputStream(bytes).readLong(TABLE_ID_BYTES);
        if (!Arrays.equals(tableBytes.put(id, bytes), bytes)) {
            var body = new ByteArrayInputStream(bytes) {
                byte[] last;

                @Override
                public byte[] read(int length) throws IOException {
                    return last = super.read(length);
                }
            };
            TableMapEventData table = new TableMapEventDataDeserializer().deserialize(body);
            if (table.getEventMetadata() != null) {
                // The labels of an ENUM are in the column's character set, and the reader would take them for UTF-8.
                var metadata = new ByteArrayInputStream(body.last) {
                    @Override
                    public String readString(int length) throws IOException {
                        return new String(read(length), ISO_8859_1);
                    }
                };
                byte[] types = table.getColumnTypes();
                table.setEventMetadata(new TableMapEventMetadataDeserializer().deserialize(metadata, types.length, types));
            }
            tables.put(id, table);
        }
        return tables.get(id);
    }

    static String name(String bytes) {
        return new String(bytes.getBytes(ISO_8859_1), UTF_8);
    }
}
