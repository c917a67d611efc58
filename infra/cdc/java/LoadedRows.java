package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import com.github.shyiko.mysql.binlog.event.Event;
import com.github.shyiko.mysql.binlog.event.EventType;
import com.github.shyiko.mysql.binlog.event.QueryEventData;
import com.github.shyiko.mysql.binlog.event.WriteRowsEventData;
import java.util.List;

/**
 * Drops the rows that Hawser inserts between two savepoints, which MySQL logs in their place. Reading a load back would
 * cost more than writing it, and would fill Kafka.
 */
final class LoadedRows implements BinaryLogClient.EventListener {
    private EventType previous;
    private boolean unread;
    private int tables;

    @Override
    public void onEvent(Event event) {
        EventType type = event.getHeader().getEventType();
        if (event.getData() instanceof QueryEventData query) {
            unread = query.getSql().equals("SAVEPOINT `hawser_unread`");
        } else if (type == EventType.TABLE_MAP) {
            tables = previous == type ? tables + 1 : 1;
        } else if (unread && tables == 1 && event.getData() instanceof WriteRowsEventData inserts) {
            // With more tables, a trigger has written some.
            inserts.setRows(List.of());
        }
        previous = type;
    }
}
