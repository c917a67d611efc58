package hawser.capture;

import io.debezium.DebeziumException;
import io.debezium.config.Configuration;
import io.debezium.relational.history.AbstractSchemaHistory;
import io.debezium.relational.history.HistoryRecord;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.function.Consumer;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;

/** A schema history that stores nothing. Debezium reads no DDL here, so it has no history to keep. */
public class NoSchemaHistory extends AbstractSchemaHistory {
    private static boolean deleted;

    /**
     * Deletes the history that release 0.1.0 kept, once DDL has made it untrue. After a rollback, that release's capture
     * then stops, where it would have put values into the wrong columns.
     */
    static synchronized void deleteEarlier(Configuration config) throws InterruptedException {
        if (deleted) return;
        String broker = config.getString("schema.history.internal.kafka.bootstrap.servers");
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", broker))) {
            admin.deleteTopics(List.of("hawser-schema-history")).all().get();
        } catch (ExecutionException error) {
            if (!(error.getCause() instanceof UnknownTopicOrPartitionException)) throw new DebeziumException(error);
        }
        deleted = true;
    }

    @Override
    protected void storeRecord(HistoryRecord record) {}

    @Override
    protected void recoverRecords(Consumer<HistoryRecord> records) {}

    @Override
    public boolean exists() {
        return true;
    }

    @Override
    public boolean storageExists() {
        return true;
    }
}
