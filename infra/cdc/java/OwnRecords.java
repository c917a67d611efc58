package hawser.capture;

import io.debezium.connector.binlog.BinlogOffsetContext;
import io.debezium.pipeline.EventDispatcher;
import io.debezium.pipeline.spi.Partition;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.header.ConnectHeaders;
import org.apache.kafka.connect.header.Headers;
import org.apache.kafka.connect.source.SourceRecord;

/**
 * Puts Hawser's own records among Debezium's. Each has the offset from before its event, so that a restart repeats it.
 * hawser/site/capture/debezium.py reads them.
 */
record OwnRecords(EventDispatcher<?, ?> dispatcher, Partition partition, BinlogOffsetContext<?> offset) {
    /** Wraps a record's fields, because Debezium's queue takes only a Struct. WholeChanges unwraps them. */
    static final class Value extends Struct {
        private static final Schema EMPTY = SchemaBuilder.struct().build();
        final Map<String, Object> fields;

        Value(Map<String, Object> fields) {
            super(EMPTY);
            this.fields = fields;
        }
    }

    String file() {
        return offset.getSource().binlogFilename();
    }

    boolean resumesByGtid() {
        return offset.gtidSet() != null;
    }

    /** Sends a record that has the fields, and their position in the binlog, under the key `kind`. */
    void send(String kind, long position, Map<String, Object> fields) throws InterruptedException {
        var placed = new HashMap<>(fields);
        placed.putAll(Map.of("file", file(), "pos", position, "index", RowSource.firstIndex));
        placed.put("gtid", offset.getSource().getCurrentGtid());
        send(Map.of(kind, placed), new ConnectHeaders());
    }

    /** Reports an uncaptured write: one that the capture cannot follow. */
    void sendUnseen(long position, String kind, String database, String table, String sql) throws InterruptedException {
        String text = String.join("\0", file(), Long.toString(position), kind, database, table, sql);
        send(Map.of(), new ConnectHeaders().addString("hawser.unseen", text));
    }

    private void send(Map<String, Object> value, Headers headers) throws InterruptedException {
        dispatcher.enqueueNotification(new SourceRecord(
                partition.getSourcePartition(), offset.getOffset(), "hawser", 0, null, null, null, new Value(value), null, headers));
    }
}
